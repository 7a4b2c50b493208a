"""Writes the fused LSTM and RNN ops as loops over their gates.

The fused integer LSTM has one scale per matrix, and no 4-bit or 16-bit form on most runtimes. As
plain ops the gates get every scheme, and a scale per row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.ir.edit import expand
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.options import Arithmetic, Concatenation, Gather, Pack, Recurrent, Split
from quant.ops.chain import Chain

# For each direction, the places of its weights and of its state. Then where rarer operands start:
# layer norms and auxiliary inputs, with which the op stays as it is.
_LAYOUTS: dict[str, tuple[list[tuple[range, tuple[int, ...]]], int]] = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": ([(range(1, 18), (18, 19))], 20),
    "BIDIRECTIONAL_SEQUENCE_LSTM": ([(range(1, 18), (35, 36)), (range(18, 35), (37, 38))], 39),
    "UNIDIRECTIONAL_SEQUENCE_RNN": ([(range(1, 4), (4,))], 5),
    "BIDIRECTIONAL_SEQUENCE_RNN": ([(range(1, 4), (4,)), (range(5, 8), (8,))], 9),
}


def expand_recurrent(model: Model, recipe: Recipe) -> list[Finding]:
    """One finding for each op that was expanded."""
    findings = []

    def rule(op: Op) -> list[Op] | None:
        if op.kind not in _LAYOUTS or not _is_plain(op) or _is_left_alone(op, recipe):
            return None
        findings.append(
            Finding(
                code="state_reset",
                severity="info",
                tensor=op.name,
                message=f"{op.kind} was written as its gates. Each call now starts from zero "
                "state, as in Keras, with no need to reset the interpreter's variables.",
                remedy="To carry state from call to call, override this op with scheme float32.",
                recipe_change={"overrides": [{"op": op.kind, "scheme": "float32"}]},
            )
        )
        return _layer(model, op)

    for subgraph in list(model.subgraphs):
        expand(subgraph, rule)
    return findings


def _is_plain(op: Op) -> bool:
    directions, rare = _LAYOUTS[op.kind]
    weights = [op.inputs[place] for places, _ in directions for place in places]
    return (
        op.input(0).is_float
        and not op.input(0).open_shape
        and not any(tensor and tensor.size for tensor in op.inputs[rare:])
        and all(t is None or not t.size or (t.is_constant and t.is_float) for t in weights)
        and not op.options_as(Recurrent).diagonal_recurrent_tensors
        and op.options_as(Recurrent).activation != "SIGN_BIT"
    )


def _is_left_alone(op: Op, recipe: Recipe) -> bool:
    return recipe.scheme_of(op.layer) in ("float32", "float16")


def _layer(model: Model, op: Op) -> list[Op]:
    chain, source = Chain(op.output), op.input(0)
    steps = source if op.options_as(Recurrent).time_major else _swap(chain, "steps", source)
    results = []
    for backward, (places, states) in enumerate(_LAYOUTS[op.kind][0]):
        weights = [t if t and t.size else None for t in (op.inputs[place] for place in places)]
        cell = _Cell(op, weights, [op.input(place).shape[-1] for place in states], bool(backward))
        sequence = _loop(model, chain, cell, steps)
        results.append(
            sequence if op.options_as(Recurrent).time_major else _swap(chain, cell.name, sequence)
        )
    if len(results) > len(op.outputs):
        shape = (*results[0].shape[:2], sum(result.shape[2] for result in results))
        opts = Concatenation(axis=2)
        results = [chain.add("both", "CONCATENATION", results, shape, opts)]
    ends = dict(zip(results, op.outputs, strict=True))
    return [replace(new, outputs=[ends.get(t, t) for t in new.outputs]) for new in chain.ops]


def _swap(chain: Chain, role: str, tensor: Tensor) -> Tensor:
    """Between batch-major and time-major."""
    first, second, width = tensor.shape
    kind, operand = (
        ("RESHAPE", [second, first, width]) if 1 in (first, second) else ("TRANSPOSE", [1, 0, 2])
    )
    inputs = [tensor, chain.constant(f"{role}_order", operand, "int32")]
    return chain.add(f"{role}_swapped", kind, inputs, (second, first, width))


@dataclass
class _Cell:
    """One direction. `widths` are those of its states: the hidden one, and an LSTM's cell."""

    op: Op
    weights: list[Tensor | None]
    widths: list[int]
    backward: bool

    @property
    def name(self) -> str:
        return "backward" if self.backward else "forward"

    def stacked(self, chain: Chain, role: str) -> Tensor:
        """The gates' constants as one, in the order input, forget, cell, output."""
        lstm, rnn = {"kernel": (0, 0), "recurrent": (4, 1), "bias": (11, 2)}[role]
        parts = self.weights[lstm : lstm + 4] if len(self.widths) == 2 else [self.weights[rnn]]
        return chain.constant(f"{self.name}_{role}", np.concatenate([t.values for t in parts if t]))

    def step(self, chain: Chain, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        def apply(kind: str, *operands: Tensor) -> Tensor:
            return chain.apply(kind, *operands) if kind != "NONE" else operands[0]

        def clip(tensor: Tensor, limit: float) -> Tensor:
            if limit <= 0:
                return tensor
            capped = apply("MINIMUM", tensor, chain.constant("high", limit))
            return apply("MAXIMUM", capped, chain.constant("low", -limit))

        def gate(total: Tensor, peephole: Tensor | None, cell: Tensor) -> Tensor:
            seen = apply("ADD", total, apply("MUL", cell, peephole)) if peephole else total
            return apply("LOGISTIC", seen)

        options = self.op.options_as(Recurrent)
        activation = options.activation
        recurrent = chain.dense("recurrent", states[0], self.stacked(chain, "recurrent"), None)
        total = apply("ADD", projected, recurrent)
        if len(states) == 1:
            return [apply(activation, total)]
        cell = states[1]
        count = total.shape[1] // cell.shape[1]
        sums = [Tensor(f"{total.name}/gate{index}", cell.shape) for index in range(count)]
        inputs: list[Tensor | None] = [chain.constant("axis", 1, "int32"), total]
        chain.ops.append(Op("SPLIT", inputs, sums, Split(num_splits=count)))
        forget = gate(sums[-3], self.weights[9], cell)
        if count == 4:
            admit = gate(sums[0], self.weights[8], cell)
        else:
            admit = apply("SUB", chain.constant("one", 1), forget)
        fresh = apply("MUL", admit, apply(activation, sums[-2]))
        cell = clip(apply("ADD", apply("MUL", forget, cell), fresh), options.cell_clip)
        hidden = apply("MUL", gate(sums[-1], self.weights[10], cell), apply(activation, cell))
        if projection := self.weights[15]:
            hidden = chain.dense("projection", hidden, projection, self.weights[16])
            hidden = clip(hidden, options.proj_clip)
        return [hidden, cell]


def _loop(model: Model, chain: Chain, cell: _Cell, steps: Tensor) -> Tensor:
    """The hidden state at every step. The loop carries: step, input sums, results, states."""
    count, batch, _ = steps.shape
    kernel, bias = cell.stacked(chain, "kernel"), cell.stacked(chain, "bias")
    initial = [
        chain.constant("first", count - 1 if cell.backward else 0, "int32"),
        chain.dense(f"{cell.name}_inputs", steps, kernel, bias),
        _zeros(chain, f"{cell.name}_empty", (count, batch, cell.widths[0])),
        *(chain.constant("state", np.zeros((batch, width))) for width in cell.widths),
    ]

    def carried(role: str) -> list[Tensor]:
        prefix = f"{chain.result.name}/{cell.name}_{role}"
        return [Tensor(f"{prefix}{place}", t.shape, t.dtype) for place, t in enumerate(initial)]

    def counting(part: Chain, kind: str, step: Tensor, value: int, dtype: str) -> Tensor:
        inputs = [step, part.constant("amount", value, "int32")]
        return part.add(
            kind.lower(), kind, inputs, (), Arithmetic() if kind == "ADD" else None, dtype
        )

    tested = carried("test")
    test = Chain(tested[0])
    goes_on = counting(test, "NOT_EQUAL", tested[0], -1 if cell.backward else count, "bool")

    step, sums, results, *states = before = carried("state")
    body = Chain(Tensor(f"{chain.result.name}/{cell.name}", ()))
    row = body.add("row", "GATHER", [sums, step], sums.shape[1:], Gather())
    states = cell.step(body, row, states)
    zero = body.constant("zero", 0, "int32")
    place = body.add("place", "PACK", [step, zero, zero], (3,), Pack(values_count=3), "int32")
    update = [results, body.reshape("result", states[0], (1, *states[0].shape)), place]
    results = body.add("results", "DYNAMIC_UPDATE_SLICE", update, results.shape)
    after = [counting(body, "ADD", step, -1 if cell.backward else 1, "int32"), sums, results]

    callees = len(model.subgraphs), len(model.subgraphs) + 1
    for inputs, outputs, part in ((tested, [goes_on], test), (before, after + states, body)):
        ops = [replace(new, origin=cell.op.layer) for new in part.ops]
        model.subgraphs.append(Subgraph(inputs, outputs, ops, part.result.name))
    chain.ops.append(Op("WHILE", list(initial), carried("final"), callees=callees))
    return chain.ops[-1].outputs[2]


def _zeros(chain: Chain, role: str, shape: tuple[int, ...]) -> Tensor:
    inputs = [chain.constant("zero", np.zeros((1, 1, 1))), chain.constant("size", shape, "int32")]
    return chain.add(role, "TILE", inputs, shape)
