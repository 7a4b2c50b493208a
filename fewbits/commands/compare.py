"""`fewbits compare`."""

from __future__ import annotations

import argparse

from fewbits.commands.quantize import DATA_HELP, MODEL_HELP, add_judge_argument
from fewbits.exports import NOT_OK
from fewbits.files import existing
from fewbits.terminal import progress_bar, say
from quant.process.spawn import Child


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FLOAT", help=f"the source: {MODEL_HELP}")
    parser.add_argument("quantized", metavar="QUANTIZED", help="a .tflite from any tool")
    parser.add_argument("--data", required=True, help=f"samples to measure on: {DATA_HELP}")
    parser.add_argument("--recipe", metavar="FILE.json", help="for `preprocess` and input shapes")
    add_judge_argument(parser.add_argument)
    parser.add_argument("--check", action="store_true", help="exit with 3 if the file is degraded")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> int:
    with Child() as child, progress_bar(args.quiet) as progress:
        from fewbits.recipes import recipe_fields
        from fewbits.summaries import print_json, summary
        from quant.api.recipe import parse_recipe
        from quant.api.requests import Compare
        from quant.process.child import run

        request = Compare(
            model=str(existing(args.model, "model")),
            quantized=str(existing(args.quantized, "quantized model")),
            data=str(existing(args.data, "data")),
            recipe=parse_recipe(recipe_fields(args.recipe, {"judge": dict(args.judge)})),
        )
        comparison = run(request, child=child, progress=progress)
    if args.json:
        print_json(comparison)
    else:
        say(*summary(comparison).lines())
    return NOT_OK if args.check and comparison.verdict != "ok" else 0
