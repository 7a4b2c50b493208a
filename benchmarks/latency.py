"""Times default files beside the float model and litert-quantizer's static and dynamic files.

    python -m benchmarks.latency OUT --corpus PREPARED --audit WORK [--audit-results NAME] --make
    python -m benchmarks.latency OUT --corpus PREPARED --audit WORK [--audit-results NAME]

`--make` writes the files that OUT lacks and times nothing. Without it, each model's files take
turns on one thread, so run that on an idle machine. Whether a peer's file keeps the task is
worked out afterwards, and only where it is much faster than the default.
"""

from __future__ import annotations

import argparse
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.audit.catalogue import CATALOGUE, DEVELOPMENT
from benchmarks.audit.program import Program
from benchmarks.audit.subject import Subject
from benchmarks.cases import Case, prepared_cases, score
from benchmarks.processes import Failure
from benchmarks.tables import print_table
from benchmarks.tools import run_command, run_peer

PEER_SCHEMES = ("w8a8", "dynamic")
_TURNS, _TURN_SECONDS = 5, 0.02
_FEW_SAMPLES = 8  # ranges do not change a file's speed
_MUCH_FASTER = 1.2
_KEPT_POINTS = 1.0


@dataclass
class Entrant:
    name: str
    model: Path
    calibration: Path
    points_lost: Callable[[Path], float]
    folder: Path
    default: Path

    def peer(self, scheme: str, samples: int | None) -> Path | None:
        """None if the peer fails on the model."""
        case = Case(self.folder / f"peer-{samples or 'all'}")
        output = case.folder / f"{scheme}.tflite"
        if not (failed := output.with_suffix(".failed")).exists() and not output.exists():
            (case.folder / "results").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.model, case.model)
            with np.load(self.calibration) as arrays:
                np.savez(case.calibration, **{key: a[:samples] for key, a in arrays.items()})
            try:
                run_peer("litert-quantizer", scheme, case, output)
            except (Failure, RuntimeError) as failure:
                failed.write_text(str(failure))
        return output if output.exists() else None

    def files(self) -> dict[str, Path]:
        if not self.default.exists():
            self.default.parent.mkdir(parents=True, exist_ok=True)
            run_command(self.model, self.calibration, {}, self.default)
        peers = {scheme: self.peer(scheme, _FEW_SAMPLES) for scheme in PEER_SCHEMES}
        made = {scheme: path for scheme, path in peers.items() if path}
        return {"float": self.model, "default": self.default, **made}

    def milliseconds(self) -> dict[str, float]:
        """Each file's fastest run. A peer's file that does not run is left out."""
        source, runs = Program(self.model.read_bytes()), {}
        with np.load(self.calibration) as arrays:
            sample = [arrays[end["key"]][0] for end in source.inputs]
        for name, path in self.files().items():
            with suppress(*(RuntimeError, ValueError, IndexError) if name in PEER_SCHEMES else ()):
                program = Program(path.read_bytes(), like=source)
                program(*sample)
                runs[name] = program.invoke
        turns = [{name: _fastest(run) for name, run in runs.items()} for _ in range(_TURNS)]
        return {name: 1e3 * min(turn[name] for turn in turns) for name in runs}


def _fastest(run: Callable[[], object]) -> float:
    times, deadline = list[float](), time.perf_counter() + _TURN_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _lost_on_corpus(case: Case, file: Path) -> float:
    found = score(case, file)
    return 100 * ((found.float_metric or 0) - (found.metric or 0))


def _lost_in_audit(subject: Subject, file: Path) -> float:
    return max(loss.lost for loss in subject.score(file))


def entrants(options: argparse.Namespace) -> Iterator[Entrant]:
    for case in prepared_cases(options.corpus) if options.corpus else ():
        folder, lost = options.out / f"corpus-{case.name}", partial(_lost_on_corpus, case)
        yield Entrant(
            case.name, case.model, case.calibration, lost, folder, folder / "default.tflite"
        )
    for name in (CATALOGUE if options.held_back else DEVELOPMENT) if options.audit else ():
        subject, folder = Subject(options.audit, name), options.out / name
        default = folder / "default.tflite"
        if options.audit_results:
            default = options.audit / options.audit_results / f"{name}.default.tflite"
        lost = partial(_lost_in_audit, subject)
        yield Entrant(name, subject.model, subject.calibration, lost, folder, default)


def _beaten_by(entrant: Entrant, times: dict[str, float]) -> str:
    """The peer's files that are much faster, each with the points that it loses."""
    said = []
    for scheme in PEER_SCHEMES:
        if times.get(scheme, np.inf) * _MUCH_FASTER < times["default"]:
            file = entrant.peer(scheme, None)
            lost = entrant.points_lost(file) if file else np.inf
            said.append(
                f"{scheme} {'KEEPS THE TASK' if lost <= _KEPT_POINTS else 'loses'} ({lost:.1f})"
            )
    return ", ".join(said)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time default files beside a peer's.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--corpus", type=Path, help="prepared by benchmarks.cases")
    parser.add_argument("--audit", type=Path, help="the work folder of benchmarks.audit")
    parser.add_argument("--audit-results", help="take the default files from this run of the audit")
    parser.add_argument("--held-back", action="store_true", help="with those models of the audit")
    parser.add_argument("--model", nargs="+", help="only these")
    parser.add_argument("--make", action="store_true")
    parser.add_argument("--time-only", action="store_true", help="do not score any peer's file")
    options = parser.parse_args()
    chosen = [e for e in entrants(options) if e.name in (options.model or [e.name])]
    for entrant in chosen:
        entrant.files()
    if options.make:
        return
    timed = [(entrant, entrant.milliseconds()) for entrant in chosen]
    rows, over_float, over_peer = [], [], []
    for entrant, times in timed:
        peers = [times[scheme] for scheme in PEER_SCHEMES if scheme in times]
        over_float.append(times["default"] / times["float"])
        over_peer += [times["default"] / min(peers)] if peers else []
        shown = [
            f"{times[k]:.3g}" if k in times else None for k in ("float", *PEER_SCHEMES, "default")
        ]
        ratios = over_float[-1], over_peer[-1] if peers else None
        rows.append(
            [entrant.name, *shown, *ratios, "" if options.time_only else _beaten_by(entrant, times)]
        )
    rows.append(["geometric mean", *[None] * 4, *map(geometric_mean, (over_float, over_peer)), ""])
    header = [
        "model",
        "float",
        "LQ static",
        "LQ dynamic",
        "default",
        "over float",
        "over the faster",
    ]
    print_table("Milliseconds on one thread", [*header, "much faster (points lost)"], rows)


if __name__ == "__main__":
    main()
