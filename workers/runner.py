"""Runs the engine for a job or an upload, and stores what it gives."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import insert

from quant.api.recipe import parse_recipe
from quant.api.report import DataSummary, ModelSummary, Report
from quant.api.requests import InspectData, InspectModel, Quantize
from quant.importers import TENSORFLOW_MODULE
from quant.importers.formats import identify
from quant.process import child
from quant.process.spawn import Child, Launcher
from quant.system.cache import sha256_of
from service import leases, metrics, results, uploads
from service.jobs import ROLES
from service.stack import Stack
from service.storage.tables import JobRow, UploadRow
from workers.attempt import Attempt
from workers.cache import Cache

# What a job would otherwise import for itself, on first use.
LAZY_MODULES = ("encodings.cp437", "numpy.ma", "numpy.random", "quant.importers.tflite")
# The importers that are slow to load, by format. onnxruntime starts a thread, so a fork loads it.
IMPORTERS = dict.fromkeys(("keras", "h5", "saved_model", "graph_def"), TENSORFLOW_MODULE) | {
    "onnx": "quant.importers.onnx.pipeline"
}
MAX_INSPECTION_SECONDS = 600
OUTPUT = "result.tflite"


class Launchers:
    """A warm process for each importer, so that no job waits for, or holds, another's framework."""

    def __init__(self, warm_tensorflow: bool) -> None:
        self._lock = threading.Lock()
        self._launchers: dict[str | None, Launcher] = {}
        self._launcher(None)
        if warm_tensorflow:
            self._launcher(TENSORFLOW_MODULE)

    def child_for(self, upload: UploadRow) -> Child:
        return Child(self._launcher(IMPORTERS.get(upload.format)))

    def _launcher(self, importer: str | None) -> Launcher:
        with self._lock:
            if importer not in self._launchers:
                modules = (importer, *LAZY_MODULES) if importer else LAZY_MODULES
                self._launchers[importer] = Launcher(modules)
            return self._launchers[importer]

    def close(self) -> None:
        with self._lock:
            for launcher in self._launchers.values():
                launcher.close()


class Workspace(contextlib.ExitStack):
    """The child's working folder. Uploads appear under the user's names, as messages show them."""

    def __init__(self, attempt: Attempt[Any], cache: Cache) -> None:
        super().__init__()
        self._attempt, self._cache = attempt, cache
        self.folder = self.enter_context(attempt.stack.scratch.folder())

    def add(self, role: str, upload: UploadRow, name: str) -> str:
        entry = self.enter_context(self._cache.entry(upload.id))
        file = self._attempt.patiently(lambda: self._attempt.stack.blobs.fetch(upload.blob, entry))
        (self.folder / role).mkdir()
        (self.folder / role / name).symlink_to(file)
        return f"{role}/{name}"

    def engine_cache(self, model: UploadRow) -> str:
        folder = self.enter_context(self._cache.entry(model.id)) / "engine"
        folder.mkdir(exist_ok=True)
        return str(folder)

    def options(self, process: Child, seconds: float) -> child.Options:
        return {
            "child": process,
            "progress": self._attempt.advance,
            "log": self._attempt.append_to_log,
            "cancel": self._attempt.cancel,
            "limits": child.Limits(seconds, self._attempt.stack.settings.job_memory_bytes),
            "cwd": self.folder,
            "scratch_dir": self.folder,
        }


class Runner:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self.cache = Cache(stack)
        self.launchers = Launchers(stack.settings.warm_tensorflow)

    def inspect(self, attempt: Attempt[UploadRow]) -> None:
        upload = attempt.claimed
        seconds = min(self._stack.settings.job_seconds, MAX_INSPECTION_SECONDS)
        summary: ModelSummary | DataSummary
        with self.launchers.child_for(upload) as process, Workspace(attempt, self.cache) as space:
            path, options = (
                space.add(upload.kind, upload, upload.name),
                space.options(process, seconds),
            )
            if upload.kind == "model":
                request = InspectModel(model=path, cache_dir=space.engine_cache(upload))
                summary = child.run(request, **options)
            else:
                summary = child.run(InspectData(data=path), **options)

        def publish() -> None:
            with attempt.transaction() as (session, row):
                row.summary = msgspec.to_builtins(summary)
                if isinstance(summary, ModelSummary):  # a glance does not see all through a tar
                    row.format = summary.format
                leases.end(session, row, "succeeded")

        attempt.patiently(publish)

    def quantize(self, attempt: Attempt[JobRow], threads: int) -> None:
        inputs = attempt.patiently(lambda: self._inputs(attempt.claimed))
        model = inputs["model"]
        with self.launchers.child_for(model) as process, Workspace(attempt, self.cache) as space:
            paths = {
                role: space.add(role, upload, getattr(attempt.claimed, f"{role}_name"))
                for role, upload in inputs.items()
            }
            request = Quantize(
                model=paths["model"],
                data=paths.get("dataset"),
                eval_data=paths.get("eval_dataset"),
                output=OUTPUT,
                recipe=parse_recipe(attempt.claimed.recipe),
                cache_dir=space.engine_cache(model),
                threads=threads,
                pictures=True,
            )
            report = child.run(request, **space.options(process, self._stack.settings.job_seconds))
            attempt.note(f"Finished with the verdict {report.verdict}")
            attempt.patiently(lambda: _publish(attempt, space.folder / OUTPUT, report))

    def _inputs(self, job: JobRow) -> dict[str, UploadRow]:
        with self._stack.database.read() as session:
            return {
                role: uploads.find(session, job.project_id, kind, upload_id)
                for role, kind in ROLES.items()
                if (upload_id := getattr(job, f"{role}_id"))
            }


def _publish(attempt: Attempt[JobRow], output: Path, report: Report) -> None:
    """Each transaction needs the lease, and only the last makes the result visible."""
    job_id, size = attempt.claimed.id, output.stat().st_size
    sha256 = sha256_of(output)
    with output.open("rb") as model:
        for index, (batch, is_last) in enumerate(results.batches(job_id, model, report)):
            attempt.stack.database.require_room(2 * min(size, results.BATCH_BYTES))  # log and file
            with attempt.transaction() as (session, row):
                if index == 0:
                    results.discard(session, job_id)  # what an outage cut short
                for table, rows in batch.items():
                    session.execute(insert(table), rows)
                if is_last:
                    row.bytes, row.sha256, row.format = size, sha256, identify(output)
                    for column, value in results.headline(report).items():
                        setattr(row, column, value)
                    leases.end(session, row, "succeeded")
                    stages = report.stage_seconds.items()
                    metrics.tally(session, (("stage_seconds", *stage) for stage in stages))
