"""The report's table of layers, and the phrase that sums it up."""

from __future__ import annotations

from collections import Counter

from quant.api.names import counted, short_names
from quant.api.report import Layer
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Grid
from quant.ir.precision import Precision
from quant.ops.roles import real_operands, real_results, rounds, table_of, weights_of
from quant.plan import Plan, Step

# SmolLM2-135M has 3,300 layers with names of 300 to 800 characters, and 2,900 of them stay float.
MAX_WHOLE_TABLE = 1000


def layer_rows(plan: Plan) -> list[Layer]:
    def types(tensors: list[Tensor | None], grids: list[Grid | None]) -> list[str]:
        return [(grid or t).dtype for t, grid in zip(tensors, grids, strict=True) if t]

    rows: dict[tuple[str, str], Layer] = {}
    labels = short_names(op.layer[0] for op in plan.steps)
    for op, step in plan.steps.items():
        name, kind = op.layer
        row = rows.setdefault(
            op.layer,
            Layer(
                name=name,
                label=labels.get(name),
                op=kind,
                scheme=step.precision.scheme,
                input_types=types(op.inputs, step.inputs),
                output_types=[],
            ),
        )
        row.output_types = types(list(op.outputs), step.outputs)
        if grid := _weight_grid(op, step):
            row.scheme = step.precision.scheme
            row.weight_bits, row.block_size = grid.num_bits, grid.block or None
    return list(rows.values())


def worth_listing(layers: list[Layer]) -> list[Layer]:
    """A long table leaves out the layers that were not quantized and cause no error."""
    if len(layers) <= MAX_WHOLE_TABLE:
        return layers
    return [layer for layer in layers if layer.scheme != "float32" or layer.error_share]


def written(plan: Plan) -> str:
    """How the layers with weights run, and how many of the others compute in another type."""
    weighted, others = dict[tuple[str, str], str](), dict[tuple[str, str], str]()
    usual = set[str]()
    for op, step in plan.steps.items():
        if weights_of(op):
            weighted[op.layer] = _storage(op, step)
            usual |= set() if table_of(op) else {step.precision.dtype}
        elif real_operands(op) and real_results(op) and rounds(op) and not op.trained_grid:
            others[op.layer] = step.precision.dtype
    counts = Counter(weighted.values())
    odd = Counter(
        dtype for layer, dtype in others.items() if layer not in weighted and dtype not in usual
    )
    if len(counts) + len(odd) <= 1:
        return next(iter(counts | odd), "float32")
    parts = [f"{kind} in {counted(count, 'layer')}" for kind, count in counts.most_common()]
    parts += [
        f"{dtype} in {counted(count, 'layer')} without weights" for dtype, count in odd.items()
    ]
    return ", ".join(parts)


def _weight_grid(op: Op, step: Step) -> Grid | None:
    weights = weights_of(op)
    return step.inputs[op.inputs.index(weights)] if weights else None


def _storage(op: Op, step: Step) -> str:
    scheme, grid = step.precision.scheme, _weight_grid(op, step)
    if grid is None:
        return scheme if step.precision.weights != "integer" else "float32"
    blocks = f" in blocks of {grid.block}" if grid.block else ""
    if table_of(op):  # it only picks rows, so it computes in no type
        return f"{grid.num_bits}-bit tables{blocks}"
    if grid.num_bits == Precision.of(scheme).weight_bits and not blocks:
        return scheme
    return f"{scheme} with {grid.num_bits}-bit weights{blocks}"
