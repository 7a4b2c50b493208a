"""Sets goals from easy to barely reachable, and tests each `ok` on the eval split.

    python -m benchmarks.goals WORK

The goals lie below what w4a8 reaches on the case, between that and w8a8, and above w8a8.
"""

from __future__ import annotations

import argparse
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from benchmarks.cases import Case, Score, prepared_cases, score
from benchmarks.peers import THREADS
from benchmarks.tables import print_table, save
from benchmarks.tools import run_command
from quant.api.recipe import Effort

SLACK = {"min_sqnr_db": 1.0, "min_agreement": 0.02, "max_bytes": 0.0}
AGREEMENTS = (0.9, 0.95, 0.99)


@dataclass
class Outcome:
    case: str
    kind: str
    goal: float
    verdict: str
    reported: float
    on_eval: float
    holds: bool | None  # None where the job did not say ok
    file_mb: float
    seconds: float


def goals_for(case: Case, kinds: list[str], effort: str) -> list[tuple[str, float]]:
    def scored(scheme: str) -> Score:
        run_command(case.model, case.calibration, {"scheme": scheme, "effort": effort}, _file(case))
        return score(case, _file(case), THREADS)

    narrow, wide = scored("w4a8"), scored("w8a8")
    low, high = sorted([narrow.sqnr_db, wide.sqnr_db])
    small, large = narrow.bytes, wide.bytes
    levels: dict[str, list[float]] = {
        "min_sqnr_db": [round(max(db, 0), 1) for db in (low - 2, (low + high) / 2, high + 3)],
        "min_agreement": list(AGREEMENTS) if case.classifies else [],
        "max_bytes": [large, (small + large) // 2, small],
    }
    return [(kind, level) for kind in kinds for level in levels[kind]]


def _file(case: Case) -> Path:
    (case.folder / "results").mkdir(exist_ok=True)
    return case.folder / "results" / "goal.tflite"


def pursue(case: Case, kind: str, goal: float, effort: str) -> Outcome:
    recipe = {"effort": effort, "goal": {kind: goal}}
    cost, report = run_command(case.model, case.calibration, recipe, _file(case))
    found = score(case, _file(case), THREADS)
    reported, on_eval = {
        "min_sqnr_db": (report["sqnr_db"], found.sqnr_db),
        "min_agreement": (report["agreement"], found.agreement or 0),
        "max_bytes": (report["size"]["bytes"], found.bytes),
    }[kind]
    holds = on_eval <= goal if kind == "max_bytes" else on_eval >= goal - SLACK[kind]
    verdict = report["verdict"]
    judged = holds if verdict == "ok" else None
    sizes = found.bytes / 1e6, cost.seconds
    return Outcome(case.name, kind, goal, verdict, reported, on_eval, judged, *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description="Test goals on the eval splits.")
    parser.add_argument("work", type=Path, help="a folder that benchmarks.cases has prepared")
    parser.add_argument("--case", nargs="+", default=[])
    parser.add_argument("--kind", nargs="+", choices=list(SLACK), default=["min_sqnr_db"])
    parser.add_argument("--effort", choices=get_args(Effort), default="balanced")
    parser.add_argument("--json", type=Path, help="default: WORK/goals.json")
    options = parser.parse_args()
    outcomes = [
        asdict(pursue(case, kind, goal, options.effort))
        for case in prepared_cases(options.work, options.case)
        for kind, goal in goals_for(case, options.kind, options.effort)
    ]
    header = ["case", "kind", "goal", "verdict", "reported", "on eval", "holds", "file MB", "s"]
    print_table("Goals", header, (list(outcome.values()) for outcome in outcomes))
    save(options.json or options.work / "goals.json", outcomes)
    raise SystemExit(any(outcome["holds"] is False for outcome in outcomes))


if __name__ == "__main__":
    main()
