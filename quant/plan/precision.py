"""Decides each op's precision from the recipe, the rule table and the target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from quant.api.errors import InputError
from quant.api.recipe import Override, Recipe
from quant.backends import Target
from quant.ir.graph import Model, Op, Subgraph
from quant.ops.roles import RULES, constant_filter, filter_of, real_operands, real_results
from quant.plan import Precision
from quant.plan.exact import exact_ops
from quant.plan.refine import AVERAGES

# In w4a8, a first layer with at most this share of the weights keeps 8 bits.
_SMALL_SHARE = 0.05
_MAX_INT8_RUN = 8192


def choose_precisions(model: Model, recipe: Recipe, target: Target) -> dict[Op, Precision]:
    """A precision for every op. The recipe's scheme must not be `auto`."""
    layers = {op.layer for op in model.ops()}
    overrides = {layer: row for row in recipe.overrides for layer in layers if row.fits(layer)}
    precisions, exact = {}, exact_ops(model)
    for subgraph in model.subgraphs:
        spared = set(_spared_from_4_bits(subgraph)) if recipe.weights.num_bits is None else set()
        wide = {*_beside_wide_grids(subgraph), *_too_coarse_for_their_grids(subgraph, target)}
        for op in subgraph.ops:
            precision = _requested(recipe, overrides.get(op.layer), op in spared)
            if precision.is_integer and op in wide:
                precision = replace(precision, scheme="w8a16", activation_bits=16)
            if precision.is_integer and op in exact:
                precisions[op] = in_float(op, exact[op], target)
            else:
                precisions[op] = supported(op, precision, target)
    return precisions


def check_overrides(model: Model, recipe: Recipe) -> None:
    layers = list(dict.fromkeys(op.layer for op in model.ops()))
    for index, override in enumerate(recipe.overrides):
        if not any(map(override.fits, layers)):
            wanted = {"match": override.match, "op": override.op}
            asked = " and ".join(f"{key} '{value}'" for key, value in wanted.items() if value)
            raise InputError(
                "bad_recipe",
                f"Recipe field overrides[{index}]: no op fits {asked}. A pattern must fit the "
                f"whole name of an op's output, such as '{layers[len(layers) // 2][0]}'. "
                f"The op types are {', '.join(sorted({kind for _, kind in layers}))}.",
                f"overrides[{index}]",
            )


def _requested(recipe: Recipe, override: Override | None, spared: bool) -> Precision:
    """An override names its own widths, so the recipe's num_bits only refine the main scheme."""
    if override is not None:
        scheme, weight_bits, activation_bits = str(override.scheme), override.num_bits, None
    else:
        scheme = "w8a8" if recipe.scheme == "w4a8" and spared else recipe.scheme
        weight_bits, activation_bits = recipe.weights.num_bits, recipe.activations.num_bits
    weight_bits = weight_bits or (4 if scheme == "w4a8" else 8)
    activation_bits = activation_bits or (16 if scheme == "w8a16" else 8)
    if scheme in ("w8a8", "w4a8") and activation_bits > 8:
        scheme = "w8a16"
    return Precision(scheme, weight_bits, activation_bits)


def _spared_from_4_bits(subgraph: Subgraph) -> Iterator[Op]:
    """Depthwise filters and a small first layer: few of the bytes, and much of the error."""
    weighted = [op for op in subgraph.ops if constant_filter(op)]
    total = sum(op.input(1).size for op in weighted)
    for op in weighted:
        first_and_small = op is weighted[0] and op.input(1).size <= _SMALL_SHARE * total
        dense = op.layer[1].endswith(("CONV_3D", "LSTM", "RNN"))
        if first_and_small or not (dense or op.layer[1] in ("CONV_2D", "FULLY_CONNECTED")):
            yield op


def _beside_wide_grids(subgraph: Subgraph) -> Iterator[Op]:
    """Ops that read or write a trained grid of over 8 bits, directly or through data movement."""
    markers = [op for op in subgraph.ops if op.kind == "FAKE_QUANT" and op.options.num_bits > 8]
    read, written = {op.output for op in markers}, {op.input(0) for op in markers}

    def passes_grid_on(op: Op) -> bool:
        return op.kind in RULES and (RULES[op.kind].shares_grid or bool(RULES[op.kind].clamp))

    for op in subgraph.ops:
        if op.kind != "FAKE_QUANT" and read.intersection(op.operands):
            read.update(op.outputs if passes_grid_on(op) else ())
            yield op
    for op in reversed(subgraph.ops):
        if op.kind != "FAKE_QUANT" and written.intersection(op.outputs):
            written.update(op.operands if passes_grid_on(op) else ())
            yield op


def _too_coarse_for_their_grids(subgraph: Subgraph, target: Target) -> Iterator[Op]:
    """Ops whose int8 kernel would round to a grid of its own on the way to a trained one."""
    markers = [op for op in subgraph.ops if op.kind == "FAKE_QUANT"]
    before = {op.output: float(op.options.scale.max()) for op in markers}
    after = {op.input(0): float(op.options.scale.max()) for op in markers}
    for op in subgraph.ops if markers else ():
        step, rule = after.get(op.output) if op.outputs else None, RULES.get(op.kind)
        if not (step and rule and rule.int16_version and target.runs(op, "int16")):
            continue
        if op.kind in AVERAGES and before.get(op.input(0), step) != step:
            yield op
        if rule.output and rule.output[0] > 1.25 * step:
            yield op


def in_float(op: Op, reason: str | None, target: Target) -> Precision:
    """The precision of an op that cannot be integer. Its weights still shrink where they can."""
    shrinks = constant_filter(op) is not None and target.runs_scheme("weight-only")
    return Precision("weight-only" if shrinks else "float32", reason=reason)


def supported(op: Op, precision: Precision, target: Target) -> Precision:
    """The nearest precision for which the op has a sound kernel."""
    if op.kind == "FAKE_QUANT":
        return Precision("w8a16" if op.options.num_bits > 8 else "w8a8")
    if not real_operands(op) and not real_results(op):
        return Precision("float32")
    if not precision.is_integer:
        return _supported_in_float(op, precision)
    rule = RULES.get(op.kind)
    if rule is None or not real_operands(op):
        return in_float(op, "it has no integer kernel", target)
    if rule.filter and not _takes_its_weights(op):
        return in_float(op, "its weights or its bias are computed at run time", target)
    if rule.clamp:  # lowering writes it as a conversion, or as MAXIMUM and MINIMUM
        return precision
    if precision.dtype == "int8" and not target.is_device and _sums_a_long_run(op):
        return replace(precision, scheme="w8a16", activation_bits=16)
    wide = precision.dtype == "int16"
    if (wide and rule.int16_version is None) or not target.runs(op, precision.dtype):
        reason = f"it has no {precision.dtype} kernel on {target.name}"
        # In float, a device would have to hold the op's constants at four times the size.
        costly = target.is_device and any(t.is_constant and t.size > 1 for t in real_operands(op))
        if wide and (costly or not target.runs(op, "float32")) and target.runs(op, "int8"):
            return replace(precision, scheme="w8a8", activation_bits=8, reason=reason)
        if wide and op.kind == "EMBEDDING_LOOKUP":
            return replace(precision, scheme="w8a8", activation_bits=8)
        return in_float(op, reason, target)
    return precision


def _sums_a_long_run(op: Op) -> bool:
    """Whether the op adds up more adjacent values than XNNPACK's int8 kernel gets right."""
    if op.kind not in ("MEAN", "SUM") or not op.input(1).is_constant:
        return False
    shape, run = op.input(0).open_shape or op.input(0).shape, 1
    axes = {axis % len(shape) for axis in op.input(1).values.flat if shape}
    for axis in takewhile(axes.__contains__, reversed(range(len(shape)))):
        run *= shape[axis] if shape[axis] >= 0 else _MAX_INT8_RUN + 1
    return run > _MAX_INT8_RUN


def _takes_its_weights(op: Op) -> bool:
    if constant_filter(op) or op.kind in ("BATCH_MATMUL", "EMBEDDING_LOOKUP"):
        return True
    return op.kind == "FULLY_CONNECTED" and op.optional_input(2) is None


def _supported_in_float(op: Op, precision: Precision) -> Precision:
    if precision.scheme in ("float32", "float16") or (filter_of(op) and constant_filter(op)):
        return precision
    if op.kind in ("GATHER", "GATHER_ND") and op.input(0).is_constant and op.input(0).size > 4096:
        return Precision("w8a8")  # picks codes from the table, and converts only those
    return Precision("float32")
