"""Quantizes a subject with each recipe and with its first remedy, and keeps what came of it."""

from __future__ import annotations

import hashlib
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import fewbits
from benchmarks.audit.subject import Subject
from benchmarks.audit.tasks import Loss
from benchmarks.cases import Case
from benchmarks.processes import Failure
from benchmarks.tools import Recipe, run_peer

RECIPES: dict[str, Recipe] = {
    "default": {},
    "w8a8": {"scheme": "w8a8", "io": "int8"},
    "w4a8": {"scheme": "w4a8"},
}
PEERS = ("litert-quantizer", "tensorflow")  # the first that takes the model gives the size


class Trial(msgspec.Struct, kw_only=True):
    """One job. `verdict` is "refused" if it wrote no file, and then `refusal` says why."""

    verdict: str
    refusal: str = ""
    bytes: int = 0
    digest: str = ""
    seconds: float = 0
    claimed_loss: float | None = None
    losses: list[Loss] = []
    remedy: Recipe | None = None
    remedied: Trial | None = None

    @property
    def worst(self) -> Loss:
        return max(self.losses, key=lambda loss: loss.lost)

    def surely_lost(self, points: float) -> bool:
        """Over so many points by some measure, beyond two standard errors."""
        return any(loss.lost - 2 * loss.error > points for loss in self.losses)


def trial(subject: Subject, recipe: str, results: Path) -> Trial:
    """A trial that `results` already holds is not run again."""
    stem = results / f"{subject.name}.{recipe}"
    memory = Path(f"{stem}.json")
    if not memory.exists():
        made = _job(subject, RECIPES[recipe], stem)
        if made.remedy:
            changed = _merged(RECIPES[recipe], made.remedy)
            if recipe != "default" and changed == {"scheme": "auto"}:  # the same job
                made.remedied = trial(subject, "default", results)
            else:
                made.remedied = _job(subject, changed, Path(f"{stem}.remedied"))
        memory.write_bytes(msgspec.json.encode(made))
    return msgspec.json.decode(memory.read_bytes(), type=Trial)


def _job(subject: Subject, recipe: Recipe, stem: Path) -> Trial:
    output, start = Path(f"{stem}.tflite"), time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore", category=fewbits.QualityWarning):
            result = fewbits.quantize(
                subject.model, subject.calibration, output=output, recipe=recipe, threads=1
            )
    except fewbits.FewbitsError as error:
        return Trial(verdict="refused", refusal=str(error))
    seconds, report = time.perf_counter() - start, msgspec.to_builtins(result.report)
    Path(f"{stem}.report.json").write_bytes(msgspec.json.encode(report))
    changes = (finding["recipe_change"] for finding in report["findings"])
    return Trial(
        verdict=report["verdict"],
        bytes=len(result.model),
        digest=hashlib.sha256(result.model).hexdigest(),
        seconds=seconds,
        claimed_loss=report.get("loss"),
        losses=subject.score(output),
        remedy=None if report["verdict"] == "ok" else next(filter(None, changes), None),
    )


def _merged(recipe: Any, change: Any) -> Any:
    """As the report's docs say: objects merge, and lists append."""
    if isinstance(recipe, dict) and isinstance(change, dict):
        return recipe | {key: _merged(recipe.get(key), value) for key, value in change.items()}
    return recipe + change if isinstance(recipe, list) else change


def peer_bytes(subject: Subject) -> int | None:
    """The size of a peer's w8a8 file, or None if no peer makes one."""
    memory = subject.folder / "peer.json"
    if not memory.exists():
        memory.write_bytes(msgspec.json.encode(_peer_bytes(subject)))
    return msgspec.json.decode(memory.read_bytes(), type=int | None)


def _peer_bytes(subject: Subject) -> int | None:
    case, output = Case(subject.folder / "peer"), subject.folder / "peer.tflite"
    (case.folder / "results").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(subject.model, case.model)
    with np.load(subject.calibration) as arrays:  # the size does not depend on the samples
        few = {key: values[:4] for key, values in arrays.items()}
    np.savez(case.calibration, **few)
    for peer in PEERS:
        try:
            run_peer(peer, "w8a8", case, output)
        except (Failure, RuntimeError) as failure:
            print(f"{subject.name}: {peer} failed: {failure}")
        else:
            return output.stat().st_size
    return None
