"""`fewbits inspect`."""

from __future__ import annotations

import argparse

from fewbits.commands.quantize import MODEL_HELP, TARGETS
from fewbits.files import existing
from fewbits.terminal import say
from quant.process.spawn import Child


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--target", metavar="T", help=TARGETS)
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(args: argparse.Namespace) -> int:
    with Child() as child:
        from fewbits.recipes import recipe_fields
        from fewbits.summaries import print_json, summary
        from quant.api.requests import InspectModel
        from quant.process.child import run

        recipe_fields(None, {"target": args.target})
        request = InspectModel(model=str(existing(args.model, "model")), target=args.target)
        model = run(request, child=child)
    if args.json:
        print_json(model)
    else:
        say(*summary(model).lines())
    return 0
