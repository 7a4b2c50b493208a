"""What the engine tells users: the same data from the command, the library and the API."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from quant.api.recipe import Kind, Recipe

Verdict = Literal["ok", "goal_missed", "degraded"]
SampleSource = Literal["eval_data", "held_out", "calibration", "self_written", "synthetic"]
Severity = Literal["info", "warning", "error"]


class Answer(msgspec.Struct, kw_only=True):
    """A whole document, as the REST API and `--json` give it."""

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self).decode())

    def to_dict(self) -> dict[str, Any]:
        """JSON's own types only, so that `json.dump` takes it."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


class Finding(msgspec.Struct, kw_only=True):
    """Something a user should know, and what was done or can be done about it."""

    code: str
    severity: Severity
    tensor: str | None = None
    message: str
    remedy: str
    # The remedy as recipe fields: objects merge into the job's recipe, and lists append to it.
    recipe_change: dict[str, Any] | None = None


class Port(msgspec.Struct, kw_only=True):
    """An input or output. Real value = scale * (code - zero_point); -1 is an open dimension."""

    name: str
    tensor: str
    signature: str | None
    type: str
    shape: list[int]
    scale: float | None = None
    zero_point: int | None = None


class Judgement(msgspec.Struct, kw_only=True):
    """One reading of an output, or of a `part` of it. `assumed` says why it was read so.

    `loss` is the estimated points of the task that are lost, with a 90% interval.
    """

    kind: Kind
    part: str | None = None
    assumed: str
    measure: str
    value: float
    loss: float
    loss_low: float
    loss_high: float
    holds: bool
    details: dict[str, float] = {}


class Output(Port, kw_only=True):
    """An output, and how close it is to the source's."""

    sqnr_db: float
    agreement: float | None = None
    float_accuracy: float | None = None
    accuracy: float | None = None
    kind: Kind | None = None
    loss: float | None = None
    degraded: bool = False
    judgements: list[Judgement] = []  # the worst first
    worst_samples: list[int] = []  # their places in the data


class CheckedOn(msgspec.Struct, kw_only=True):
    """The samples on which the written file was measured."""

    source: SampleSource
    samples: int
    calibration_samples: int = 0  # those of the fit that the figures also include


class Layer(msgspec.Struct, kw_only=True):
    """One op, named after its first output."""

    name: str
    label: str | None = None  # of a long name, the part that differs from the others
    op: str
    scheme: str
    weight_bits: int | None = None  # of integer weights
    block_size: int | None = None
    input_types: list[str]
    output_types: list[str]
    # Estimates, from effort `balanced` up or for a degraded file: its part of the output error
    # (0 to 1), and the SQNR that the outputs would have if it were the only quantized layer.
    error_share: float | None = None
    sqnr_db: float | None = None


class Histogram(msgspec.Struct, kw_only=True):
    """Counts of sampled values in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]


class GridSummary(msgspec.Struct, kw_only=True):
    """How the file stores a tensor. `min` and `max` are the real values of its extreme codes.

    For blocks, and for the longest lists of a large model, `scales` is empty and `zero_points`
    has each value once.
    """

    type: str
    num_bits: int
    axis: int | None
    block_size: int | None = None
    scales: list[float]
    zero_points: list[int]
    scale_count: int | None = None
    min_scale: float | None = None
    max_scale: float | None = None
    min: float
    max: float


class TensorStatistics(msgspec.Struct, kw_only=True):
    """A tensor of the file, and the values that it took in the float model.

    `equalized` is its range after its channels were scaled, which is what its grid then holds.
    """

    name: str
    subgraph: int = 0
    kind: Literal["activation", "weight"]
    type: str | None = None
    shape: list[int]
    min: float
    max: float
    equalized: tuple[float, float] | None = None
    histogram: Histogram | None = None
    grid: GridSummary | None = None


class FakeQuant(msgspec.Struct, kw_only=True):
    """A fake-quant node as the source has it. `tensor` and `grid` are what it is in the file."""

    name: str
    op: str
    tensor: str | None
    kind: Literal["activation", "weight"]
    num_bits: int
    narrow_range: bool
    axis: int | None
    scales: list[float]
    zero_points: list[int]
    status: Literal["kept", "moved", "float"]
    grid: GridSummary | None = None


class Size(msgspec.Struct, kw_only=True):
    """`source_bytes` is the source as a .tflite file."""

    source_bytes: int
    bytes: int


class SignatureLatency(msgspec.Struct, kw_only=True):
    """One call of one signature."""

    signature: str | None
    float_ms: float
    quantized_ms: float


class Latency(msgspec.Struct, kw_only=True):
    """One run on one thread of the machine that did the job: of the first signature, and each."""

    float_ms: float
    quantized_ms: float
    off_xnnpack: dict[str, int] = {}
    signatures: list[SignatureLatency] = []


class Refusal(msgspec.Struct, kw_only=True):
    """Why a target would not take an op."""

    op: str
    tensor: str
    reason: str
    remedy: str


class TargetFit(msgspec.Struct, kw_only=True):
    """Whether a target takes a file. `tool` names the device tool that confirmed it, if any."""

    target: str
    accepted: bool
    refusals: list[Refusal] = []
    tool: str | None = None
    arena_bytes: int | None = None
    flash_bytes: int | None = None
    max_step_difference: int | None = None
    cpu_ops: list[str] = []
    estimates: dict[str, float] = {}


class Trial(msgspec.Struct, kw_only=True):
    """A file that the engine made and ran while it searched."""

    label: str
    bytes: int
    sqnr_db: float
    agreement: float | None = None
    loss: float | None = None
    chosen: bool = False


class Panel(msgspec.Struct):
    """A WebP image, which JSON holds in base64."""

    image: bytes
    caption: str


class Picture(msgspec.Struct, kw_only=True):
    """One of the samples that changed most. `sample` counts from 0 in the data that was checked."""

    output: str
    sample: int
    source: Panel
    quantized: Panel


class MetricScores(msgspec.Struct, kw_only=True):
    """What the caller's own `metric` gave. Higher is better."""

    source: float
    quantized: float


class Comparison(Answer, kw_only=True):
    """A quantized file beside its source. SQNR is the outputs' mean; the rest are their worst."""

    verdict: Verdict
    sqnr_db: float
    agreement: float | None
    inputs: list[Port]
    outputs: list[Output]
    checked_on: CheckedOn
    layers: list[Layer]
    findings: list[Finding]
    size: Size
    written: str | None = None  # the precisions that the file holds, as a phrase
    latency: Latency
    min_runtime: str | None = None
    degraded: bool = False  # also under the verdict goal_missed
    loss: float | None = None
    metric: MetricScores | None = None

    def __post_init__(self) -> None:
        self.degraded |= any(finding.code == "degraded" for finding in self.findings)

    @property
    def worst_sqnr_db(self) -> float:
        """Of the outputs that are judged."""
        judged = (output.sqnr_db for output in self.outputs if output.kind != "ignore")
        return min(judged, default=self.sqnr_db)


class Report(Comparison, kw_only=True):
    """The outcome of a quantization. `recipe` is resolved: it reproduces the file."""

    recipe: Recipe
    target: TargetFit
    tensors: list[TensorStatistics]
    fake_quants: list[FakeQuant]
    trials: list[Trial]
    stage_seconds: dict[str, float]
    versions: dict[str, str]
    pictures: list[Picture] = []  # They show the user's data, so they come only on request.


class ModelSummary(Answer, kw_only=True):
    """What is in a model."""

    format: str
    bytes: int
    inputs: list[Port]
    outputs: list[Port]
    signatures: list[str]
    ops: dict[str, int]
    parameters: int
    fake_quants: int
    quantized: bool
    findings: list[Finding]
    target: TargetFit | None = None
    min_runtime: str | None = None  # of a .tflite file


class ArraySummary(msgspec.Struct, kw_only=True):
    """One array of a dataset; axis 0 counts samples, and -1 is a size that varies."""

    name: str
    type: str
    shape: list[int]


class DataSummary(msgspec.Struct, kw_only=True):
    """What is in a dataset."""

    format: str
    samples: int
    arrays: list[ArraySummary]
