"""A typed client of the REST API."""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self, TypeVar, Unpack
from urllib.parse import quote

import httpx2
import msgspec

from fewbits.files import PathLike, check_outputs, write, writing
from fewbits.recipes import RecipeKeywords, RecipeLike, recipe_fields
from fewbits.result import Result
from fewbits.staging import DataLike, ModelLike, Stage, unicode_name
from fewbits.transport import QUIET_SECONDS, Transport, recipe_field
from quant.api.errors import FewbitsError, InputError
from quant.api.report import Report, Verdict
from quant.api.requests import Progress
from quant.system.cache import sha256_of
from service.schemas import ACTIVE, Dataset, Job, JobRequest, Model, Page, Status, Summary

DEFAULT_URL = "http://127.0.0.1:8000"
COLLECTIONS = {Model: "/v1/models", Dataset: "/v1/datasets", Job: "/v1/jobs"}
# The library's names for what a failed job blames.
ARGUMENTS = {"model_id": "model", "dataset_id": "data", "eval_dataset_id": "eval_data"}
BROKEN_STREAM = (httpx2.ReadTimeout, httpx2.ReadError, httpx2.RemoteProtocolError)

Stored = TypeVar("Stored", Model, Dataset)


class Client:
    """A fewbits service. Use it in a `with` block, or call `close`.

    `url` and `api_key` default to FEWBITS_SERVER and FEWBITS_API_KEY. A request that meets a lost
    connection or a busy service is tried again for up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, patience: float = 120
    ) -> None:
        url = url or os.environ.get("FEWBITS_SERVER") or DEFAULT_URL
        self._transport = Transport(url, api_key or os.environ.get("FEWBITS_API_KEY"), patience)
        self.url = self._transport.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def quantize(
        self,
        model: ModelLike,
        data: DataLike | None = None,
        *,
        eval_data: DataLike | None = None,
        output: PathLike | None = None,
        recipe: RecipeLike = None,
        progress: Progress | None = None,
        name: str | None = None,
        pictures: bool = False,
        **fields: Unpack[RecipeKeywords],
    ) -> Result:
        """`fewbits.quantize` on the service: upload, submit, wait and download."""
        if "metric" in fields:
            remedy = "Use fewbits.quantize, or give the result to fewbits.compare with the metric."
            raise InputError("bad_metric", f"A service runs none of your code. {remedy}")
        check_outputs([output] if output else [], [model, data, eval_data, recipe])
        job = self.start(model, data, eval_data, recipe_fields(recipe, fields), progress, name=name)
        content = io.BytesIO()
        self._fetch(self.wait(job, progress=progress), content)
        if output:
            write({output: [content.getvalue()]})
        return Result(content.getvalue(), self.report(job, pictures=pictures))

    def start(
        self,
        model: ModelLike,
        data: DataLike | None = None,
        eval_data: DataLike | None = None,
        recipe: RecipeLike = None,
        progress: Progress | None = None,
        *,
        name: str | None = None,
    ) -> Job:
        """Upload what the service lacks, and submit a job."""
        fields = recipe_fields(recipe, {})
        with Stage() as stage:
            source, *samples = stage.job(model, data, eval_data, fields.get("input_shapes"))
            uploaded = self._upload(Model, stage.model_file(source), progress)
            dataset, eval_dataset = (
                self._upload(Dataset, stage.one_file(path), progress) if path else None
                for path in samples
            )
        return self.submit(uploaded, dataset, eval_dataset=eval_dataset, recipe=fields, name=name)

    def upload_model(
        self, model: ModelLike, progress: Progress | None = None, *, example: DataLike | None = None
    ) -> Model:
        """Upload a model, unless the service has the same bytes.

        A PyTorch module needs some data as an `example` of its inputs.
        """
        with Stage() as stage:
            source, *_ = stage.job(model, example, None, None)
            return self._upload(Model, stage.model_file(source), progress)

    def upload_dataset(self, data: DataLike, progress: Progress | None = None) -> Dataset:
        """Upload samples, unless the service has the same bytes."""
        with Stage() as stage:
            return self._upload(Dataset, stage.one_file(stage.data(data)), progress)

    def submit(
        self,
        model: Model | str,
        dataset: Dataset | str | None = None,
        *,
        eval_dataset: Dataset | str | None = None,
        recipe: RecipeLike = None,
        name: str | None = None,
        webhook_url: str | None = None,
        idempotency_key: str | None = None,
        **fields: Unpack[RecipeKeywords],
    ) -> Job:
        """Queue a job on uploads or their ids. However often it is retried, it makes one job."""
        request = JobRequest(
            model_id=_id(model),
            dataset_id=_id(dataset) if dataset else None,
            eval_dataset_id=_id(eval_dataset) if eval_dataset else None,
            recipe=recipe_fields(recipe, fields),
            webhook_url=webhook_url,
            name=name,
            model_name=getattr(model, "name", None),
            dataset_name=getattr(dataset, "name", None),
            eval_dataset_name=getattr(eval_dataset, "name", None),
        )
        headers = {"Idempotency-Key": idempotency_key or str(uuid.uuid4())}
        body = msgspec.to_builtins(request)
        return self._transport.document(Job, "POST", COLLECTIONS[Job], json=body, headers=headers)

    def job(self, job: Job | str) -> Job:
        """The job as it is now."""
        return self._transport.document(Job, "GET", _path(job))

    def jobs(
        self,
        *,
        status: Status | None = None,
        verdict: Verdict | None = None,
        model: Model | str | None = None,
        name: str = "",
    ) -> Iterator[Job]:
        """Jobs, newest first, fetched as needed. `name` is part of their own or their model's."""
        filters = {
            "status": status,
            "verdict": verdict,
            "model_id": model and _id(model),
            "q": name,
        }
        params = {key: value for key, value in filters.items() if value}
        while True:
            page = self._transport.document(Page[Job], "GET", COLLECTIONS[Job], params=params)
            yield from page.items
            if page.next is None:
                return
            params["cursor"] = page.next

    def wait(
        self, job: Job | str, *, progress: Progress | None = None, timeout: float = math.inf
    ) -> Job:
        """The job once it has succeeded. Raises its error if it fails, or TimeoutError."""
        deadline = time.monotonic() + timeout

        def follow(response: httpx2.Response) -> Job | None:
            # A stream that falls silent or breaks has not failed: the next one starts afresh.
            with contextlib.suppress(*BROKEN_STREAM):
                for count, event in enumerate(httpx2.EventSource(response, max_event_size=None)):
                    state = msgspec.json.decode(event.data, type=Job)
                    if state.status not in ACTIVE:
                        return state
                    if progress:
                        progress(state.progress.stage, state.progress.fraction)
                    # This stream's next silence could outlast the deadline. A new one's cannot.
                    if count and time.monotonic() + QUIET_SECONDS > deadline:
                        break
            return None

        path, ended, trouble = f"{_path(job)}/events", None, ""
        while not ended:
            try:
                ended = self._transport.request(follow, "GET", path, deadline=deadline)
            except FewbitsError as error:
                if isinstance(error, InputError) or time.monotonic() < deadline:
                    raise
                trouble = f" {error}"
            if not ended and time.monotonic() >= deadline:
                raise TimeoutError(f"The job {_id(job)} did not end within {timeout:g} s.{trouble}")
        if ended.status == "succeeded":
            return ended
        if ended.error is None:
            raise FewbitsError("cancelled", f"The job {ended.id} was cancelled.")
        field = ARGUMENTS.get(ended.error.field or "") or recipe_field(ended.error.field)
        kind = InputError if ended.error.bad_input else FewbitsError
        raise kind(ended.error.code, ended.error.message, field)

    def cancel(self, job: Job | str) -> Job:
        """Stop a job. One that has ended stays as it is."""
        return self._transport.document(Job, "POST", f"{_path(job)}/cancel")

    def rename(self, job: Job | str, name: str | None) -> Job:
        """Give a job a name, or take it away."""
        return self._transport.document(Job, "PATCH", _path(job), json={"name": name})

    def report(self, job: Job | str, *, pictures: bool = False) -> Report:
        """The report of a job that has succeeded. Its `pictures` show samples of the data."""
        query = {"pictures": pictures}
        return self._transport.document(Report, "GET", f"{_path(job)}/report", params=query)

    def download(self, job: Job | str, output: PathLike) -> None:
        """Write the job's .tflite, whole and checked against its SHA-256, or not at all."""
        check_outputs([output])
        with writing(output) as file:
            self._fetch(job if isinstance(job, Job) and job.sha256 else self.job(job), file)

    def delete(self, item: Job | Model | Dataset) -> None:
        """Remove a job with its result, or an upload. What is gone already is no error."""
        try:
            self._transport.request(httpx2.Response.read, "DELETE", _path(item))
        except InputError as error:
            if error.code != "not_found":
                raise

    def summary(self) -> Summary:
        """Counts, durations and bytes saved."""
        return self._transport.document(Summary, "GET", "/v1/summary")

    def _upload(self, kind: type[Stored], path: Path, progress: Progress | None) -> Stored:
        params = {"sha256": sha256_of(path)}
        page = self._transport.document(Page[msgspec.Raw], "GET", COLLECTIONS[kind], params=params)
        name = unicode_name(path.name)
        if page.items:  # The service knows it by its first name. The caller's jobs carry this one.
            return msgspec.structs.replace(msgspec.json.decode(page.items[0], type=kind), name=name)
        with _Upload(path, progress) as upload:  # httpx2 rewinds it for each try.
            files = {"file": (name, upload)}
            return self._transport.document(kind, "POST", COLLECTIONS[kind], files=files)

    def _fetch(self, job: Job, file: BinaryIO) -> None:
        def save(response: httpx2.Response) -> str:
            file.seek(0)
            file.truncate()
            digest = hashlib.sha256()
            for chunk in response.iter_bytes():
                digest.update(chunk)
                file.write(chunk)
            return digest.hexdigest()

        if self._transport.request(save, "GET", f"{_path(job)}/model") != job.sha256:
            raise FewbitsError("bad_download", "The file changed on its way. Download it again.")


class _Upload(io.FileIO):
    """A file that reports how much of it has been read."""

    def __init__(self, path: Path, progress: Progress | None) -> None:
        super().__init__(path)
        self._size, self._progress = path.stat().st_size, progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self._progress and chunk:
            self._progress("upload", self.tell() / self._size)
        return chunk


def _id(item: Job | Model | Dataset | str) -> str:
    return item if isinstance(item, str) else item.id


def _path(item: Job | Model | Dataset | str) -> str:
    collection = COLLECTIONS[Job if isinstance(item, str) else type(item)]
    return f"{collection}/{quote(_id(item), safe='')}"
