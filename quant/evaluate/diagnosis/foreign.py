"""Reads any tool's quantized file as a float graph and a plan, so that it can be diagnosed."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from quant.api.names import counted
from quant.api.report import Finding
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Grid
from quant.ir.precision import FLOAT32, Precision
from quant.ops.chain import Chain
from quant.ops.roles import clamp_of, filter_of, has_role, scale_rule
from quant.plan import Plan, Step

_SATURATED_BIAS = 2**30 - 2**20


def as_planned(model: Model) -> tuple[Model, Plan]:
    plan = Plan({})
    subgraphs = [_dequantized(subgraph, plan) for subgraph in model.subgraphs]
    return replace(model, subgraphs=subgraphs), plan


def _dequantized(subgraph: Subgraph, plan: Plan) -> Subgraph:
    real = {tensor: _real(tensor) for tensor in subgraph.tensors()}
    stored: dict[Tensor, Grid | None] = {}
    ops = []
    for op in subgraph.ops:
        if has_role(op, "conversion"):
            real[op.output] = real[op.input(0)]
            stored[op.output] = op.input(0).grid if op.input(0).is_constant else op.output.grid
            continue
        inputs = [real[tensor] if tensor else None for tensor in op.inputs]
        twin = replace(op, inputs=inputs, outputs=[real[t] for t in op.outputs], version=1)
        grids = [stored.get(tensor, tensor.grid) if tensor else None for tensor in op.inputs]
        plan.steps[twin] = Step(_precision(op, grids), grids, [t.grid for t in op.outputs])
        ops.append(twin)
        if op.outputs and (clamp := _saturation(op)):
            chain = Chain(op.output)
            real[op.output] = chain.add("saturated", clamp, [twin.output], twin.output.shape)
            ops.append(replace(chain.ops[0], origin=op.layer))
            plan.steps[ops[-1]] = Step(
                plan.steps[twin].precision, [op.output.grid], [op.output.grid]
            )
    return Subgraph([real[t] for t in subgraph.inputs], [real[t] for t in subgraph.outputs], ops)


def _real(tensor: Tensor) -> Tensor:
    if tensor.grid is None and tensor.dtype != "float16":
        return tensor
    grid, weight = tensor.grid, tensor.weight
    if weight is not None:
        weight = weight.widened(
            grid and grid.key, grid.decode if grid else partial(np.asarray, dtype=np.float32)
        )
    return replace(tensor, dtype="float32", weight=weight, grid=None)


def _saturation(op: Op) -> str | None:
    """The clamp that a file may leave to the ends of a grid that starts at zero."""
    grid = op.output.grid
    if not (grid and scale_rule(op) == "free") or grid.zero != grid.low or clamp_of(op)[0] == 0:
        return None
    return "RELU_0_TO_1" if abs(grid.range[1] - 1) < 1e-5 else "RELU"


def _precision(op: Op, grids: list[Grid | None]) -> Precision:
    filter = filter_of(op)
    weights = grids[filter.index] if filter else None
    types = {t.dtype for t in (*op.operands, *op.outputs) if t.grid and not t.is_constant}
    if types:
        packed = weights is not None and weights.num_bits < 8
        return Precision.of("w8a16" if "int16" in types else "w4a8" if packed else "w8a8")
    if filter and weights:
        return Precision.of("dynamic" if op.input(filter.index).grid else "weight-only")
    return FLOAT32


def saturated_biases(model: Model) -> list[Finding]:
    biases = [(op, op.optional_input(f.bias)) for op in model.ops() if (f := filter_of(op))]
    saturated = [
        op
        for op, bias in biases
        if bias and bias.is_constant and bias.dtype == "int32"
        if np.abs(bias.values.astype(np.int64)).max(initial=0) >= _SATURATED_BIAS
    ]
    return [
        Finding(
            code="saturated_bias",
            severity="warning",
            tensor=op.name,
            message=f"A bias fills the accumulator in {counted(len(saturated), 'layer')}, "
            f"starting with {op.name}.",
            remedy="Nearly dead channels cause this. fewbits coarsens their weights instead.",
        )
        for op in saturated[:1]
    ]
