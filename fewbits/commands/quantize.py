"""`fewbits quantize`. The engine's process starts first, and the other imports run beside it."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits import exports
from fewbits.files import existing
from fewbits.terminal import progress_bar, warn
from quant.process.spawn import Child

if TYPE_CHECKING:
    from quant.api.report import Report
    from service.schemas import Job

MODEL_HELP = ".tflite, .onnx, .litertlm, .keras, .h5, a SavedModel, or a frozen .pb"
DATA_HELP = ".npy, .npz, CSV, or a folder or archive of images, .npy files or text"
TARGETS = "litert, litert-gpu, tflite-micro, ethos-u55, ethos-u85"
WORD_FLAGS = {
    "scheme": "auto, w8a8, w8a16, w4a8, dynamic, weight-only, float16",
    "effort": "fast, balanced, max",
    "target": TARGETS,
    "runtime": "the oldest that must run the file: "
    "2.14, 2.16, litert-1.2, litert-1.4, litert-2.1, litert-2.2, litert-2.3, litert-2.4",
    "io": "auto, float32, int8, uint8, int16",
    "layout": "source, channels-last",
}
KINDS = "classes, tokens, scores, detections, mask, embedding, values, state, ignore"
GOALS = ("min_sqnr_db", "min_agreement", "max_accuracy_drop", "max_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--data", help=f"samples to calibrate on: {DATA_HELP}")
    parser.add_argument("--eval-data", metavar="DATA", help="other samples, to measure the result")
    parser.add_argument("--server", metavar="URL", help="run on a service, with FEWBITS_API_KEY")
    parser.add_argument("--name", help="for the job on a service, and the title of the report")
    parser.add_argument("--threads", type=int, metavar="N", help="on this machine; default: all")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    exports.add_output_arguments(parser)

    flag = parser.add_argument_group("recipe (flags override the file)").add_argument
    flag("--recipe", metavar="FILE.json", help="a recipe file, or - for standard input")
    for name, words in WORD_FLAGS.items():
        flag(f"--{name}", metavar=name[0].upper(), help=words)
    flag(
        "--input-grid",
        action="append",
        default=[],
        type=_input_grid,
        metavar="NAME=SCALE,ZERO",
        help="pin an integer input's scale and zero point; may be repeated",
    )
    flag("--weight-bits", type=int, metavar="N", help="2 to 8")
    flag("--block-size", type=int, metavar="N", help="weights to a scale, a multiple of 32")
    flag("--activation-bits", type=int, metavar="N", help="2 to 16")
    switch = argparse.BooleanOptionalAction
    flag("--narrow-range", action=switch, help="weights leave out the lowest code; default: on")
    flag("--per-axis", action=switch, help="weights have a scale per channel; default: on")
    flag("--split-outputs", action=switch, help="an output of unlike parts becomes one for each")
    add_judge_argument(flag)
    flag("--min-sqnr-db", type=float, metavar="DB", help="goal: the smallest file this close")
    flag("--min-agreement", type=float, metavar="A", help="goal: the same for decisions, 0 to 1")
    flag("--max-accuracy-drop", type=float, metavar="D", help="goal: the same for labels, 0 to 1")
    flag("--max-bytes", type=int, metavar="N", help="goal: the best file of this size or less")


def add_judge_argument(flag: Callable[..., object]) -> None:
    meaning = f"what an output is, where the guess is wrong: {KINDS}; may be repeated"
    flag("--judge", action="append", default=[], type=_named, metavar="OUTPUT=KIND", help=meaning)


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} needs a name, then = and its value")
    return name, value


def _input_grid(text: str) -> tuple[str, dict[str, float]]:
    name, numbers = _named(text)
    scale, _, zero_point = numbers.partition(",")
    try:
        return name, {"scale": float(Fraction(scale)), "zero_point": int(zero_point or 0)}
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like x=1/255,-128") from None


def run(args: argparse.Namespace) -> int:
    report, job = _on_service(args) if args.server is not None else (_on_this_machine(args), None)
    return exports.finish(args, report, args.name or Path(args.model).absolute().name, job)


def _on_this_machine(args: argparse.Namespace) -> Report:
    with Child() as child, progress_bar(args.quiet) as progress:
        from fewbits.recipes import checked_threads
        from quant.api.recipe import parse_recipe
        from quant.api.requests import Quantize
        from quant.process.child import run

        request = Quantize(
            recipe=parse_recipe(_checked_recipe(args)),
            model=args.model,
            data=args.data,
            eval_data=args.eval_data,
            output=args.output,
            threads=checked_threads(args.threads),
            pictures=args.pictures,
        )
        return run(request, child=child, progress=progress)


def _on_service(args: argparse.Namespace) -> tuple[Report, Job]:
    from fewbits.client import Client

    recipe = _checked_recipe(args)
    with Client(args.server) as client, progress_bar(args.quiet) as progress:
        job = client.start(args.model, args.data, args.eval_data, recipe, progress, name=args.name)
        try:
            job = client.wait(job, progress=progress)
        except KeyboardInterrupt:
            warn("", f"The job {job.id} goes on. `fewbits jobs` can cancel or download it.")
            raise
        client.download(job, args.output)
        return client.report(job, pictures=args.pictures), job


def _checked_recipe(args: argparse.Namespace) -> dict[str, Any]:
    """The recipe's fields, once every path is known to be fit for its use."""
    from fewbits.recipes import recipe_fields
    from quant.importers.formats import identify

    inputs = {"model": args.model, "data": args.data, "evaluation data": args.eval_data}
    paths = [existing(path, role) for role, path in inputs.items() if path is not None]
    exports.check(args, [*paths, args.recipe])
    if args.c_array:
        exports.check_c_array(identify(paths[0]))
    flags = vars(args)
    changes = {name: flags[name] for name in (*WORD_FLAGS, "split_outputs")}
    sections = {
        "weights": {
            "num_bits": args.weight_bits,
            "narrow_range": args.narrow_range,
            "per_axis": args.per_axis,
            "block_size": args.block_size,
        },
        "activations": {"num_bits": args.activation_bits},
        "judge": dict(args.judge),
        "input_grids": dict(args.input_grid),
        "goal": {name: flags[name] for name in GOALS},
    }
    for section, values in sections.items():
        changes[section] = {k: v for k, v in values.items() if v is not None} or None
    return recipe_fields(args.recipe, changes)
