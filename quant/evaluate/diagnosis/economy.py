"""Says why a result is slower or larger than its source."""

from __future__ import annotations

from collections.abc import Iterator

from quant.api.recipe import Recipe
from quant.api.report import Finding, Latency, Severity, SignatureLatency, Size
from quant.backends.cost import cost_for
from quant.backends.registry import BACKENDS
from quant.ir.graph import Model, Tensor
from quant.ir.grid import STORAGE_BITS
from quant.ops.roles import has_role

# Ratios of times, and milliseconds, within which one run on a busy machine cannot be trusted.
# Less will do where the cost model agrees.
_SLOWER, _SLOWER_MS = 1.2, 0.02
_SLOWER_AS_EXPECTED, _SLOWER_AS_EXPECTED_MS = 1.05, 0.002
_TRIVIAL_BYTES = 4096
_SCALE_BYTES = 12  # a float32 scale and an int64 zero point


def slower(source: Model, quantized: Model, latency: Latency, recipe: Recipe) -> Iterator[Finding]:
    """A device's speed cannot be told from this machine's."""
    backend = BACKENDS[recipe.target]
    pairs = {
        a.key: (a.index, b.index)
        for a, b in zip(source.entries(), quantized.entries(), strict=False)
    }
    for timed in latency.signatures if not backend.is_device else ():
        if timed.signature not in pairs or not _exceeds(
            timed, _SLOWER_AS_EXPECTED, _SLOWER_AS_EXPECTED_MS
        ):
            continue
        before, after = map(cost_for(backend).by_op, (source, quantized), pairs[timed.signature])
        grown = [label for label, _ in (after - before).most_common(3)]
        if after.total() > _SLOWER_AS_EXPECTED * before.total():
            outside = [label for label in grown if label in latency.off_xnnpack]
            cause = f"The time goes to {', '.join(grown)}"
            cause += f"; XNNPACK has no such kernel for {', '.join(outside)}." if outside else "."
            yield _slower(timed, cause, "warning", _remedy(source, quantized, recipe))
        elif _exceeds(timed, _SLOWER, _SLOWER_MS):
            cause = (
                "This CPU may lack int8 dot products, or was busy. With them, as on a phone, "
                f"it is estimated to take {after.total() / before.total():.2f} times the source's."
            )
            yield _slower(timed, cause, "info", "Time it on the device itself.")


def _exceeds(timed: SignatureLatency, ratio: float, milliseconds: float) -> bool:
    limit = max(ratio * timed.float_ms, timed.float_ms + milliseconds)
    return timed.float_ms > 0 and timed.quantized_ms > limit


def _remedy(source: Model, quantized: Model, recipe: Recipe) -> str:
    loops = [any(has_role(op, "loop") for op in model.ops()) for model in (source, quantized)]
    if loops == [False, True]:
        return "A float32 override keeps a fused recurrent op, which is faster and has state."
    if recipe.scheme == "auto":
        return "The scheme weight-only is as small, and runs at about the source's speed."
    return "The scheme auto, with float32 ends, takes the fastest kernels that keep the task."


def _slower(timed: SignatureLatency, cause: str, severity: Severity, remedy: str) -> Finding:
    call = f"A call of {timed.signature}" if timed.signature else "A call"
    return Finding(
        code="slower",
        severity=severity,
        message=f"{call} takes {timed.quantized_ms:.3g} ms here, and the source's "
        f"{timed.float_ms:.3g} ms. {cause}",
        remedy=remedy,
    )


def larger(source: Model, quantized: Model, size: Size) -> Iterator[Finding]:
    if size.bytes <= size.source_bytes:
        return
    weights, scales = _weight_bytes(quantized), _scale_bytes(quantized)
    counts = [len(list(model.ops())) for model in (source, quantized)]
    if any(tensor.step_of for tensor in quantized.tensors()):
        cause = f"Its loops were unrolled, which made {counts[1]:,} ops of {counts[0]:,}."
        remedy = "With the scheme dynamic, loops stay loops."
    elif weights > size.source_bytes / 2:
        cause = "The source stores its weights in few bits already."
        remedy = "Use fewer weight bits, or keep the source."
    else:
        cause = f"It has few weights ({weights:,} bytes), beside {scales:,} bytes of scales and "
        cause += f"{counts[1]:,} ops."
        remedy = "Set weights.per_axis to false for fewer scales, or keep the source."
    yield Finding(
        code="larger",
        severity="warning" if size.bytes > size.source_bytes + _TRIVIAL_BYTES else "info",
        message=f"The file has {size.bytes:,} bytes, and its source {size.source_bytes:,}. {cause}",
        remedy=remedy,
    )


def _weight_bytes(model: Model) -> int:
    def stored(tensor: Tensor) -> int:
        return tensor.size * STORAGE_BITS.get(tensor.dtype, 8 * tensor.values.itemsize) // 8

    return sum({t.weight: stored(t) for t in model.tensors() if t.is_constant}.values())


def _scale_bytes(model: Model) -> int:
    return _SCALE_BYTES * sum(tensor.grid.scale.size for tensor in model.tensors() if tensor.grid)
