"""Runs fewbits and its peers side by side, each as a whole process.

    python -m benchmarks.run WORK --scheme w8a8 w4a8 --effort fast balanced --interface command http

WORK is a folder that benchmarks.cases has prepared. The files stay in WORK/CASE/results.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, get_args

from benchmarks import peers, tools
from benchmarks.cases import Case, Score, prepared_cases, score
from benchmarks.processes import Cost, Failure, median
from benchmarks.runtime import Runner, runs_without_xnnpack
from benchmarks.tables import print_table, save
from quant.api.recipe import Effort, Scheme, TargetName

TOOLS = ("fewbits", "tensorflow", "litert-quantizer", "floor")
Interface = Callable[[Path, Path, tools.Recipe, Path], tuple[Cost, Any]]


@dataclass(frozen=True)
class Contender:
    tool: str
    scheme: str = "float"
    effort: str = ""
    interface: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, asdict(self).values()))


@dataclass
class Result:
    """The floor's score and latency are the float model's."""

    case: str
    contender: Contender
    cost: Cost | None = None
    score: Score | None = None
    latency_ms: float | None = None
    runs_without_xnnpack: bool | None = None
    verdict: str | None = None
    failure: str | None = None


def contenders(options: argparse.Namespace) -> Iterator[Contender]:
    if "floor" in options.tool:
        yield Contender("floor")
    schemes = dict.fromkeys(map(_peer_scheme, options.scheme))
    for tool, scheme in product(options.tool, schemes):
        if scheme in peers.SCHEMES.get(tool, ()):
            yield Contender(tool, scheme)
    if "fewbits" in options.tool:
        for choice in product(options.scheme, options.effort, options.interface):
            yield Contender("fewbits", *choice)


def _peer_scheme(scheme: str) -> str:
    return "w8a8" if scheme == "auto" else scheme


def measure(
    case: Case, who: Contender, interfaces: dict[str, Interface], options: argparse.Namespace
) -> Result:
    result = Result(case.name, who)
    output = case.folder / "results" / f"{str(who).replace(' ', '_')}.tflite"
    output.parent.mkdir(exist_ok=True)
    try:
        if who.tool == "fewbits":
            recipe = {"scheme": who.scheme, "effort": who.effort, "target": options.target}
            job = case.model, case.calibration, recipe, output
            runs = [interfaces[who.interface](*job) for _ in range(options.repeat)]
            result.cost, result.verdict = median([cost for cost, _ in runs]), runs[0][1]["verdict"]
        elif not (options.reuse and (output.exists() or who.tool == "floor")):
            peer_job = who.tool, who.scheme, case, output
            result.cost = median([tools.run_peer(*peer_job) for _ in range(options.repeat)])
        if not options.time_only:
            file = case.model if who.tool == "floor" else output
            result.score = score(case, file, peers.THREADS)
            sample = next(case.samples(case.calibration))
            runner = Runner(file, options.latency_threads, like=case.runner)
            result.latency_ms = runner.latency_ms(sample)
            result.runs_without_xnnpack = runs_without_xnnpack(file, sample, like=case.runner)
    except (Failure, RuntimeError) as failure:  # LiteRT raises the second for a file it refuses
        result.failure = str(failure)
    print(f"{case.name}, {who}: {result.failure or result.cost or 'reused'}", file=sys.stderr)
    return result


def print_results(results: list[Result]) -> None:
    def row(result: Result) -> list[object]:
        cost, found = result.cost, result.score
        cells: list[object] = [result.case, result.contender]
        cells += [cost.seconds, cost.peak_mb] if cost else [None] * 2
        if found:
            each = ", ".join(f"{ratio:.1f}" for ratio in found.output_sqnr_db)
            cells += [each, found.metric, found.agreement, found.bytes / 1e6, found.float_ops]
        else:
            cells += [None] * 5
        needs = "needs XNNPACK" if result.runs_without_xnnpack is False else None
        remarks = filter(
            None, [result.verdict, needs, result.failure and f"fails: {result.failure}"]
        )
        return [*cells, result.latency_ms, "; ".join(remarks)]

    header = ["case", "tool", "s", "peak MB", "SQNR dB", "metric", "agreement", "file MB"]
    print_table("Results", [*header, "float ops", "latency ms", "remarks"], map(row, results))


def print_ratios(results: list[Result]) -> None:
    """Over the cases on which both have the figure."""
    by_contender: dict[Contender, dict[str, Result]] = {}
    for result in results:
        by_contender.setdefault(result.contender, {})[result.case] = result
    rows: list[list[object]] = []
    for who in (who for who in by_contender if who.tool == "fewbits"):
        rivals = {
            other.tool: found
            for other, found in by_contender.items()
            if other.tool == "floor"
            or (other.tool != "fewbits" and other.scheme == _peer_scheme(who.scheme))
        }
        scored = [r for tool in rivals.keys() - {"floor"} for r in rivals[tool].values() if r.score]
        if len(rivals.keys() - {"floor"}) > 1:
            scored.sort(key=lambda result: result.score.sqnr_db if result.score else 0)
            rivals["the more exact peer"] = {result.case: result for result in scored}
        for rival, theirs in rivals.items():
            pairs = [
                (ours, theirs[case]) for case, ours in by_contender[who].items() if case in theirs
            ]
            rows.append([who, rival, *_ratios(pairs, rival == "floor")])
    header = ["fewbits", "against", "times as fast", "at worst", "memory ratio", "dB gained"]
    header += ["at worst", "worst output", "size ratio", "latency ratio"]
    if rows:
        print_table("Ratios (geometric means) and gains (means)", header, rows)


def _ratios(pairs: list[tuple[Result, Result]], against_float: bool) -> list[float | None]:
    def mean(ratios: list[float]) -> float | None:
        return geometric_mean(ratios) if ratios else None

    costs = [(a.cost, b.cost) for a, b in pairs if a.cost and b.cost]
    scores = [(a.score, b.score) for a, b in pairs if a.score and b.score]
    compared = [] if against_float else scores
    speeds = [b.seconds / a.seconds for a, b in costs]
    gains = [a.sqnr_db - b.sqnr_db for a, b in compared]
    outputs = (zip(a.output_sqnr_db, b.output_sqnr_db, strict=True) for a, b in compared)
    return [
        mean(speeds),
        min(speeds, default=None),
        mean([a.peak_mb / b.peak_mb for a, b in costs]),
        fmean(gains) if gains else None,
        min(gains, default=None),
        min((ours - theirs for output in outputs for ours, theirs in output), default=None),
        mean([a.bytes / b.bytes for a, b in scores]),
        mean([a.latency_ms / b.latency_ms for a, b in pairs if a.latency_ms and b.latency_ms]),
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run fewbits and its peers side by side.")
    add = parser.add_argument
    add("work", type=Path, help="a folder that benchmarks.cases has prepared")
    add("--case", nargs="+", default=[])
    add("--tool", nargs="+", choices=TOOLS, default=TOOLS)
    add("--scheme", nargs="+", choices=get_args(Scheme), default=["w8a8"])
    add("--effort", nargs="+", choices=get_args(Effort), default=["fast", "balanced"])
    add("--interface", nargs="+", choices=["library", "command", "http"], default=["command"])
    add("--target", choices=get_args(TargetName), default="litert")
    add("--repeat", type=int, default=1, help="report the median of this many runs")
    add("--latency-threads", type=int, default=1)
    add("--reuse", action="store_true", help="score the peers' earlier files, with no times")
    add("--time-only", action="store_true", help="do not score the files")
    add("--json", type=Path, help="where to save the results (default: WORK/run.json)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    cases = prepared_cases(options.work, options.case)
    interfaces: dict[str, Interface] = {"command": tools.run_command, "library": tools.run_library}
    with ExitStack() as stack:
        if "http" in options.interface and "fewbits" in options.tool:
            interfaces["http"] = stack.enter_context(tools.serving()).run
            first = prepared_cases(options.work)[0]
            warming = (
                first.model,
                first.calibration,
                {"effort": "fast"},
                first.folder / "warm.tflite",
            )
            interfaces["http"](*warming)
        results = [
            measure(*job, interfaces, options) for job in product(cases, contenders(options))
        ]
    print_results(results)
    print_ratios(results)
    save(options.json or options.work / "run.json", [asdict(result) for result in results])


if __name__ == "__main__":
    main()
