"""Builds models with loops, branches and variables, in the forms that converters give them."""

from dataclasses import replace

import numpy as np

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.options import Arithmetic, Composite, Concatenation, Gather, Recurrent, VarHandle
from testkit.builder import Builder


class FlowBuilder(Builder):
    def __init__(self, seed=0, callees=None):
        super().__init__(seed)
        self.callees = [] if callees is None else callees

    def subgraph(self, build, values):
        """Add the subgraph that `build(net, *inputs)` makes, and return its index and outputs."""
        net = FlowBuilder(int(self.random.integers(1 << 30)), self.callees)
        inputs = [replace(t, name=f"carried{i}", weight=None) for i, t in enumerate(values)]
        outputs = list(build(net, *inputs))
        self.callees.append(Subgraph(inputs, outputs, net.ops, f"callee{len(self.callees)}"))
        return len(self.callees), outputs

    def _call(self, kind, inputs, like, callees, opts=None):
        outputs = [
            replace(t, name=f"{kind.lower()}{len(self.ops)}_{i}", weight=None)
            for i, t in enumerate(like)
        ]
        self.ops.append(Op(kind, list(inputs), outputs, opts, callees=callees))
        return outputs

    def loop(self, condition, body, *values):
        callees = self.subgraph(condition, values)[0], self.subgraph(body, values)[0]
        return self._call("WHILE", values, values, callees)

    def repeat(self, count, body, *values):
        """`body(net, step, *values)`, a number of times that is an int or a tensor."""
        count = self.constant(count, "int32") if isinstance(count, int) else count
        return self.loop(
            lambda net, step, count, *_: [net.op("LESS", [step, count], dtype="bool")],
            lambda net, step, count, *rest: [net.next(step), count, *body(net, step, *rest)],
            self.constant(0, "int32"),
            count,
            *values,
        )[2:]

    def next(self, step):
        return self.op("ADD", [step, 1], opts=Arithmetic(), dtype="int32")

    def branch(self, test, then, otherwise, *values):
        index, outputs = self.subgraph(then, values)
        callees = index, self.subgraph(otherwise, values)[0]
        return self._call("IF", [test, *values], outputs, callees)

    def composite(self, build, *values):
        index, outputs = self.subgraph(build, values)
        opts = Composite(name="test.block", composite_attributes=b"\0\0\1\0\0\x24\1")
        return self._call("STABLEHLO_COMPOSITE", values, outputs, (index,), opts)

    def handle(self, name):
        opts = VarHandle(container="", shared_name=name)
        return self.op("VAR_HANDLE", [], (), opts, "resource")

    def assign(self, handle, value):
        self.ops.append(Op("ASSIGN_VARIABLE", [handle, value], []))

    def initialize(self, **variables):
        def assign_all(net):
            for name, values in variables.items():
                net.assign(net.handle(name), net.constant(values))
            return []

        callees = (self.subgraph(assign_all, [])[0],)
        self.ops.append(Op("CALL_ONCE", [], [], callees=callees))

    def set_row(self, rows, step, value, in_place=False):
        """A tensor list's update, in either of the converter's two forms."""

        def place(first, rest):
            inputs = [self.op("RESHAPE", [first, [1]], (1,), dtype="int32"), rest]
            return self.op("CONCATENATION", inputs, (3,), Concatenation(), "int32")

        row = self.reshape(value, (1, *value.shape))
        if in_place:
            return self.op("DYNAMIC_UPDATE_SLICE", [rows, row, place(step, [0, 0])])
        before = self.op("SLICE", [rows, [0, 0, 0], place(step, [-1, -1])], (-1, -1, -1))
        start = place(self.next(step), [0, 0])
        after = self.op("SLICE", [rows, start, [-1, -1, -1]], (-1, *value.shape))
        return self.op("CONCATENATION", [before, row, after], rows.shape, Concatenation())

    def model(self, *outputs):
        model = super().model(*outputs)
        model.subgraphs += self.callees
        return model


def recurrent_layer(net, steps, count=None, units=8, in_place=False):
    """A plain RNN over the first axis. Its recurrent weights are passed in, as Keras may do."""

    def body(net, step, steps, weights, rows, state):
        row = net.op("GATHER", [steps, step], steps.shape[1:], Gather())
        total = net.binary(
            "ADD",
            net.dense(row, units, name="project"),
            net.dense(state, units, weights=weights, name="recur"),
        )
        state = net.op("TANH", [total], name="state")
        return steps, weights, net.set_row(rows, step, state, in_place), state

    weights = net.weights(units, units, spread=0.5 * units**-0.5)
    rows = net.constant(np.zeros((steps.shape[0], 1, units)))
    state = net.constant(np.zeros((1, units)))
    return net.repeat(count or steps.shape[0], body, steps, weights, rows, state)[2:]


def fused_layer(kind, batch=1, count=5, major=False, coupled=False, extras=False, merged=False):
    """One of the fused sequence ops. `extras` adds peepholes, a projection and clipping."""
    net, width, cells = Builder(), 6, 8
    hidden = 4 if extras else cells
    both, lstm = kind.startswith("BI"), kind.endswith("LSTM")

    def state(size):
        return Tensor("state", (batch, size), is_variable=True)

    def gates(*shape):
        return [
            None if coupled and not gate else net.weights(*shape, spread=0.4) for gate in range(4)
        ]

    def direction():
        if not lstm:
            return [net.weights(cells, n, spread=0.3) for n in (width, cells)] + [
                net.weights(cells),
                state(cells),
            ]
        peepholes = gates(cells)[:3] if extras else [None] * 3
        projection = [net.weights(hidden, cells), net.weights(hidden)] if extras else [None] * 2
        return gates(cells, width) + gates(cells, hidden) + peepholes + gates(cells) + projection

    lead = (count, batch) if major else (batch, count)
    inputs = [net.input((*lead, width))] + [t for _ in range(1 + both) for t in direction()]
    if lstm:
        inputs += [state(size) for _ in range(1 + both) for size in (hidden, cells)]
    inputs += [None] * {(True, True): 9, (True, False): 3, (False, True): 4}.get((both, lstm), 0)
    clips = {"cell_clip": 0.8, "proj_clip": 1.5} if extras else {}
    opts = Recurrent(activation="TANH", time_major=major, merge_outputs=merged, **clips)
    outputs = [net.op(kind, inputs, (*lead, hidden * (1 + merged)), opts)]
    if both and not merged:
        outputs.append(Tensor("backward", outputs[0].shape))
        net.ops[-1].outputs = outputs
    return net.model(*outputs)
