"""A model of the catalogue in the work folder: prepared once, and scoring any file made of it."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.audit.catalogue import CATALOGUE, Entry
from benchmarks.audit.program import Program
from benchmarks.audit.tasks import Loss, Samples


@dataclass(frozen=True)
class Subject:
    work: Path
    name: str

    @property
    def entry(self) -> Entry:
        return CATALOGUE[self.name]

    @property
    def folder(self) -> Path:
        return self.work / "models" / self.name

    @property
    def model(self) -> Path:
        return self.folder / "model.tflite"

    @property
    def calibration(self) -> Path:
        return self.folder / "calibration.npz"

    def prepare(self) -> None:
        """Fetch the model, make its samples and keep the float answers to the fresh ones."""
        if (self.folder / "fresh.pickle").exists():
            return
        sources = self.work / "sources"
        sources.mkdir(parents=True, exist_ok=True)
        (self.folder / "scores").mkdir(parents=True, exist_ok=True)
        self.model.write_bytes(self.entry.model.read(sources))
        samples, program = self.entry.samples(sources), Program(self.model.read_bytes())
        keys = [end["key"] for end in program.inputs]
        arrays: dict[str, Any] = dict(zip(keys, samples.calibration, strict=True))
        np.savez(self.calibration, **arrays)
        fresh = Samples([], samples.fresh, samples.truth), self.entry.task.answers(program, samples)
        (self.folder / "fresh.pickle").write_bytes(pickle.dumps(fresh))

    @cached_property
    def _fresh(self) -> tuple[Samples, list[Any]]:
        samples, reference = pickle.loads((self.folder / "fresh.pickle").read_bytes())
        return samples, reference

    def score(self, file: Path) -> list[Loss]:
        """What the file loses by each of the task's measures. The folder remembers it."""
        model = file.read_bytes()
        memory = self.folder / "scores" / f"{hashlib.sha256(model).hexdigest()}.json"
        if not memory.exists():
            task, (samples, reference) = self.entry.task, self._fresh
            answers = task.answers(Program(model, like=Program(self.model.read_bytes())), samples)
            memory.write_bytes(msgspec.json.encode(task.losses(answers, reference, samples)))
        return msgspec.json.decode(memory.read_bytes(), type=list[Loss])
