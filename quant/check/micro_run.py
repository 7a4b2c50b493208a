"""Runs a file on the Micro interpreter, and holds it to LiteRT's reference kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quant.backends.litert.runtime import Kernels, Session
from quant.backends.litert.writer import serialize
from quant.check.detection_op import detector_places
from quant.ir.dtypes import OPAQUE_TYPES, numpy_type
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array, Grid
from quant.ops.roles import is_streaming, multiplications
from quant.system.isolate import ToolError, isolated

Values = list[Array]

MAX_SAMPLES = 8
_WORK = 30_000_000  # multiplications, shared out between the samples; both sides are plain loops
_MAX_ARENA_BYTES = (1 << 31) - 16
# The reference kernels lack ELU and ROUND and get an integer SUM wrong, so the others have a say.
_ORACLES: tuple[Kernels, ...] = ("reference", "builtin")
_FLOAT_STEP = 1e-4  # of a float tensor's largest value
# Sound kernels round differently. In int16 some also interpolate in tables.
_TOLERATED_STEPS = {"int16": 128, "int8": 1, "uint8": 1, "float32": 1}
_SCORES = Tensor("scores", (), "int8", grid=Grid.full("int8", 1 / 256))
_MAGNIFIED = 16  # by loops and state, whose ops cannot be judged alone


@dataclass
class Comparison:
    """`steps` is the largest gap in an output, or None if LiteRT cannot run the file.

    `gaps` has the ops whose result differs when both sides are given the same operands. The
    outputs' gap is `unexplained` if it is too large to come from those.
    """

    arena_bytes: int
    steps: int | None
    gaps: dict[Op, int]
    unexplained: bool = False

    @property
    def wrong(self) -> list[Op]:
        gaps = self.gaps.items()
        return [op for op, steps in gaps if steps > _TOLERATED_STEPS.get(op.output.dtype, 0)]


def affordable_samples(model: Model) -> int:
    return max(1, min(MAX_SAMPLES, _WORK // _work(model)))


def _work(model: Model) -> int:
    return 1 + sum(multiplications(op) or sum(t.size for t in op.outputs) for op in model.ops())


def _seconds(model: Model) -> float:
    return 3 * _work(model) / _WORK


def compare(path: Path, model: Model, samples: Sequence[Values]) -> Comparison:
    """Raises ToolError if Micro refuses the file or crashes on it."""
    content, main = path.read_bytes(), model.subgraphs[0]
    found, log = isolated(lambda: on_micro(content, model, samples), _seconds(model))
    arena = re.search(r"Arena allocation total (\d+)", log)
    assert arena is not None
    summed = any(op.kind == "SUM" and op.output.grid for op in model.ops())
    oracles = _ORACLES[1:] if summed else _ORACLES
    runs = (_on_litert(content, model, kernels, samples) for kernels in oracles)
    if (expected := next(filter(None, runs), None)) is None:
        return Comparison(int(arena[1]), None, {})
    producers = main.producers()
    stored = [
        producers[t].input(0) if t in producers and producers[t].kind == "DEQUANTIZE" else t
        for t in main.outputs
    ]
    if places := detector_places(main):
        stored[places[2]] = _SCORES
        for pair in zip(expected, found, strict=True):
            _keep_scores(places, *pair)
    steps = max(_gaps(stored, expected, found), default=0)
    gaps = _gaps_by_op(model, samples)
    tolerated = max((_TOLERATED_STEPS.get(t.dtype, 1) for t in stored), default=1)
    if all(map(_stands_alone, main.ops)):
        unexplained = steps > tolerated and not gaps
    else:
        unexplained = steps > tolerated * _MAGNIFIED
    return Comparison(int(arena[1]), steps, gaps, unexplained)


def _keep_scores(places: list[int], expected: Values, found: Values) -> None:
    """Equal scores come in any order, and what follows the last detection is never written."""
    boxes, classes, scores, count = places
    both = int(min(expected[count].item(), found[count].item()))
    if found[boxes].size == expected[boxes].size:
        for values in (expected, found):
            values[scores] = values[scores].ravel()[:both]
            values[boxes] = values[classes] = values[count] = np.zeros(0)


def _gaps_by_op(model: Model, samples: Sequence[Values]) -> dict[Op, int]:
    """Later ops can hide a wrong one, or magnify a rounding, so each is judged alone."""
    main = model.subgraphs[0]
    ops = list(filter(_stands_alone, main.ops))
    live = [t for op in ops for t in (*op.operands, *op.outputs) if not t.is_constant]
    live = list(dict.fromkeys(live))
    opened = Model([replace(main, outputs=live), *model.subgraphs[1:]])
    seen, _ = isolated(lambda: on_micro(serialize(opened), opened, samples), _seconds(model))
    places = {tensor: place for place, tensor in enumerate(live)}

    def picked(tensors: list[Tensor]) -> list[Values]:
        return [[values[places[tensor]] for tensor in tensors] for values in seen]

    gaps = dict.fromkeys(ops, math.inf)
    # LiteRT interpolates some int16 functions coarsely, so the op in float has the last word.
    for kernels, in_float in (*((kernels, False) for kernels in _ORACLES), ("builtin", True)):
        if not (doubted := [op for op, steps in gaps.items() if steps > 1]):
            break
        fed = {t: replace(t) for op in doubted for t in op.operands if not t.is_constant}
        cut = [replace(op, inputs=[t and fed.get(t, t) for t in op.inputs]) for op in doubted]
        cut = [new for op in cut for new in (_in_float(op) if in_float else [op])]
        results = [tensor for op in doubted for tensor in op.outputs]
        graph = Model([Subgraph(list(fed.values()), results, cut)])
        if expected := _on_litert(serialize(graph), graph, kernels, picked(list(fed))):
            steps = dict(zip(results, _gaps(results, expected, picked(results)), strict=True))
            gaps |= {op: min(gaps[op], max(steps[t] for t in op.outputs)) for op in doubted}
    return {op: int(steps) for op, steps in gaps.items() if 0 < steps < math.inf}


def _in_float(op: Op) -> list[Op]:
    """A function of one quantized tensor, between conversions. Any other op stays as it is."""
    if len(op.inputs) != 1 or len(op.outputs) != 1 or not (op.input(0).grid and op.output.grid):
        return [op]
    source, result = (Tensor(t.name, t.shape) for t in (op.input(0), op.output))
    middle = [] if op.kind == "QUANTIZE" else [replace(op, inputs=[source], outputs=[result])]
    last = Op("QUANTIZE", [result if middle else source], op.outputs)
    return [Op("DEQUANTIZE", op.inputs, [source]), *middle, last]


def _stands_alone(op: Op) -> bool:
    stateful = any(t.is_variable or t.dtype in OPAQUE_TYPES for t in (*op.operands, *op.outputs))
    return bool(op.outputs) and not (stateful or op.callees or op.custom_code)


def _gaps(tensors: list[Tensor], expected: list[Values], found: list[Values]) -> list[int]:
    """For each tensor, the largest difference over the samples, in steps of its grid."""

    def gap(tensor: Tensor, wanted: Array, got: Array) -> int:
        if wanted.size != got.size:
            return 1 << 31
        step = 1.0
        if wanted.dtype.kind == "f":
            peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-6))
            step = tensor.grid.step if tensor.grid else peak * _FLOAT_STEP
        wanted, got = (np.nan_to_num(values.astype(np.float32).ravel()) for values in (wanted, got))
        return min(round(float(np.abs(wanted.astype(float) - got).max(initial=0)) / step), 1 << 31)

    pairs = list(zip(expected, found, strict=True))
    return [max(gap(t, a[place], b[place]) for a, b in pairs) for place, t in enumerate(tensors)]


def _ample_arena(model: Model) -> int:
    """Room for all activations at once, for each channel's factors, and for any op's scratch."""
    tensors = model.tensors()
    live = sum(t.size * numpy_type(t.dtype).itemsize for t in tensors if not t.is_constant)
    factors = sum(1024 + 16 * max(t.shape, default=0) for t in tensors)
    scratch = 8 * max((tensor.size for tensor in tensors), default=0)
    return min(2 * live + factors + scratch + (1 << 16), _MAX_ARENA_BYTES)


def on_micro(content: bytes, model: Model, samples: Sequence[Values]) -> list[Values]:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ample_arena(model))
    forgets = any(tensor.is_variable for tensor in model.tensors()) and not is_streaming(model)
    results = []
    for inputs in samples:
        if forgets:
            interpreter.reset()
        for index, values in enumerate(inputs):
            interpreter.set_input(values, index)
        interpreter.invoke()
        results.append([interpreter.get_output(i) for i in range(len(model.subgraphs[0].outputs))])
    interpreter.print_allocations()
    return results


def _on_litert(
    content: bytes, model: Model, kernels: Kernels, samples: Sequence[Values]
) -> list[Values] | None:
    def run() -> list[Values]:
        return list(map(Session(content, kernels).run, samples))

    try:
        return isolated(run, _seconds(model))[0]
    except ToolError:
        return None
