"""The JSON documents of the REST API. Importing this is cheap, so the client shares them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from quant.api.report import (
    ArraySummary,
    CheckedOn,
    DataSummary,
    ModelSummary,
    Port,
    TensorStatistics,
    Verdict,
)

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("queued", "running")

RecipeFields = Annotated[
    dict[str, Any], Meta(extra_json_schema={"$ref": "#/components/schemas/Recipe"})
]
JobName = Annotated[str, Meta(max_length=200)]
FileName = Annotated[str, Meta(max_length=4096)]
Item = TypeVar("Item")


class Problem(msgspec.Struct, kw_only=True):
    """An RFC 9457 problem document. `field` is a dotted path in the request."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    field: str | None = None


class Failure(msgspec.Struct):
    """Why a job or an inspection failed. `field` is a dotted path in the job's request.

    With `bad_input`, the model, the data or the recipe is at fault: trying again will not help.
    """

    code: str
    message: str
    field: str | None = None
    bad_input: bool = False


class Page(msgspec.Struct, Generic[Item]):
    """Part of a list, newest first. Pass `next` as `cursor` for the rest."""

    items: list[Item]
    next: str | None


class StatisticsPage(msgspec.Struct):
    """Part of a job's tensors, in the graph's order. `total` counts all that fit the filter."""

    items: list[TensorStatistics]
    next: str | None
    total: int


class Upload(msgspec.Struct, kw_only=True):
    """A stored file. `status` and `error` are those of a worker's look at it."""

    id: str
    name: str
    sha256: str
    bytes: int
    created_at: datetime
    status: Status
    error: Failure | None


class Model(Upload, kw_only=True):
    """An uploaded model. `status`, `error` and what follows come from a worker's look at it."""

    format: str
    inputs: list[Port] | None
    outputs: list[Port] | None
    summary: ModelSummary | None


class Dataset(Upload, kw_only=True):
    """Uploaded samples. `status`, `error` and what follows come from a worker's look at them."""

    arrays: list[ArraySummary] | None
    summary: DataSummary | None


class JobRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """What to quantize, and how.

    An upload keeps the name that its bytes first came with. `model_name` and the like give this
    job's own name for it. `rerun_of` is the job that this one is a variation of.
    """

    model_id: str
    dataset_id: str | None = None
    eval_dataset_id: str | None = None
    recipe: RecipeFields | None = None
    webhook_url: Annotated[str, Meta(max_length=2000)] | None = None
    name: JobName | None = None
    rerun_of: Annotated[str, Meta(max_length=64)] | None = None
    model_name: FileName | None = None
    dataset_name: FileName | None = None
    eval_dataset_name: FileName | None = None


class JobChange(msgspec.Struct, forbid_unknown_fields=True):
    """A new name for a job, or none."""

    name: JobName | None


class JobProgress(msgspec.Struct):
    """The stage that a job is in, and the finished fraction of the whole job."""

    stage: str
    fraction: float


class Webhook(msgspec.Struct):
    """The call that tells of a job's end."""

    url: str
    status: Literal["pending", "delivered", "failed"]
    attempts: int


class Job(msgspec.Struct, kw_only=True):
    """One quantization. The fields from `verdict` to `sha256` describe its result.

    `degraded` is also true of a poor file whose verdict is `goal_missed`. `format` is `tflite`,
    or `litertlm` for a bundle.
    """

    id: str
    name: str | None = None
    rerun_of: str | None = None
    status: Status
    progress: JobProgress
    error: Failure | None
    verdict: Verdict | None
    degraded: bool = False
    loss: float | None = None
    sqnr_db: float | None
    worst_sqnr_db: float | None = None
    checked_on: CheckedOn | None = None
    agreement: float | None
    bytes: int | None
    source_bytes: int | None
    latency_ms: float | None
    format: str | None = None
    sha256: str | None
    model_id: str
    model_name: str
    model_sha256: str | None = None
    dataset_id: str | None
    dataset_name: str | None
    eval_dataset_id: str | None
    eval_dataset_name: str | None
    recipe: RecipeFields
    attempts: int
    webhook: Webhook | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Summary(msgspec.Struct, kw_only=True):
    """Totals over what a project now stores. Sizes and times are those of succeeded jobs."""

    jobs: dict[Status, int]
    verdicts: dict[Verdict, int]
    degraded: int = 0
    models: int
    datasets: int
    upload_bytes: int
    source_bytes: int
    result_bytes: int
    bytes_saved: int
    mean_queue_seconds: float | None
    mean_run_seconds: float | None
    max_run_seconds: float | None


class SignIn(msgspec.Struct, forbid_unknown_fields=True):
    """An API key, to be kept in a cookie."""

    key: str


class Session(msgspec.Struct, kw_only=True):
    """Who the caller is. With no keys, everyone on loopback is signed in."""

    keys_required: bool
    signed_in: bool
    project: str | None


class ServiceLimits(msgspec.Struct, kw_only=True):
    """What this service refuses."""

    max_upload_bytes: int
    max_recipe_bytes: int
    max_queued_jobs: int
    rate_limit: str
    retention_days: float | None = None


class WebhookSecret(msgspec.Struct):
    """The key with which this project's webhooks are signed, as Standard Webhooks define."""

    secret: str


class Health(msgspec.Struct):
    """The answer of a health check."""

    status: Literal["ok"]
