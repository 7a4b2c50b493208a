"""Small language models, in the forms that litert-torch writes."""

import numpy as np
from flatbuffers import flexbuffers

from quant.ir.graph import Model, Op, Signature, Subgraph, Tensor
from quant.ir.options import BatchMatMul, Composite, FullyConnected, Pack, Reducer, Softmax
from quant.ops.chain import Chain

VOCABULARY, HEAD = 160, 16


class Transformer:
    """Seeded weights, with a tied table and a few large channels, as trained models have."""

    def __init__(self, seed=0, depth=2, width=64, hidden=128, vocabulary=VOCABULARY):
        self.random = np.random.default_rng(seed)
        self.width, self.heads = width, width // HEAD
        self.table = self._matrix("table", vocabulary, width)
        self.places = Tensor.constant("places", self.random.normal(0, 0.03, (256, width)))
        shapes = dict.fromkeys("qkvo", (width, width))
        shapes |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        self.blocks = [
            {name: self._matrix(f"{name}{index}", *shape) for name, shape in shapes.items()}
            | {name: self._gain(f"{name}{index}", 0.5) for name in ("before", "between")}
            for index in range(depth)
        ]
        self.last_gain = self._gain("last", 2.0)

    def _matrix(self, name, rows, columns):
        mixed = self.random.normal(size=(rows, 6)) @ self.random.normal(size=(6, columns))
        values = 0.35 * mixed + 0.5 * self.random.normal(size=(rows, columns))
        return Tensor.constant(name, values * columns**-0.5)

    def _gain(self, name, size):
        gain = self.random.uniform(0.5, 1.5, self.width)
        gain[self.random.integers(self.width, size=2)] = 8
        return Tensor.constant(name, size * gain)

    def plain(self, length=16, causal=True):
        """Takes `tokens` [1, length] and gives `logits`."""
        net = _Net(self, "plain", length, None)
        mask = np.triu(np.full((length, length), -1e9 * causal), 1)
        positions = Tensor.constant("positions", np.arange(length), "int32")
        logits = net.logits(net.body(positions, Tensor.constant("mask", mask)))
        signature = Signature("serving_default", 0, {"tokens": 0}, {"logits": 0})
        return Model([Subgraph([net.tokens], [logits], net.chain.ops)], [signature])

    def cached(self, prefill=8, slots=40, mask_as_input=True):
        """With `prefill_N` and `decode` signatures, a KV cache, and norms as composites."""
        subgraphs, signatures = [None, None], []
        for index, (key, length) in enumerate([(f"prefill_{prefill}", prefill), ("decode", 1)]):
            net = _Net(self, key, length, subgraphs, slots)
            positions = Tensor("input_pos", (length,), "int32")
            inputs = {"tokens": net.tokens, "input_pos": positions}
            if mask_as_input:
                mask = inputs["mask"] = Tensor("mask", (1, 1, length, slots))
            else:
                table = Tensor.constant("masks", np.triu(np.full((slots, slots), -1e9), 1))
                rows = net.chain.shaped(positions, length, 1)
                mask = net.chain.add("mask", "GATHER_ND", [table, rows], (length, slots))
            hidden = net.body(positions, mask)
            inputs |= {name: old for name, (old, _) in net.caches.items()}
            outputs = {name: new for name, (_, new) in net.caches.items()}
            outputs |= {"logits": net.logits(hidden)} if key == "decode" else {}
            subgraphs[index] = Subgraph([*inputs.values()], [*outputs.values()], net.chain.ops)
            places = ({name: i for i, name in enumerate(ends)} for ends in (inputs, outputs))
            signatures.append(Signature(key, index, *places))
        return Model(subgraphs, signatures)


class _Net:
    def __init__(self, weights, name, length, subgraphs, slots=None):
        self.weights, self.length, self.subgraphs, self.slots = weights, length, subgraphs, slots
        self.chain, self.caches = Chain(Tensor(name, ())), {}
        self.tokens = Tensor("tokens", (1, length), "int32")

    def add(self, kind, inputs, shape, options=None, dtype="float32"):
        return self.chain.add(
            f"{kind.lower()}{len(self.chain.ops)}", kind, inputs, shape, options, dtype
        )

    def dense(self, x, weights):
        shape, options = (*x.shape[:-1], weights.shape[0]), FullyConnected(keep_num_dims=True)
        return self.chain.add(
            f"{weights.name}_product", "FULLY_CONNECTED", [x, weights, None], shape, options
        )

    def norm(self, x, gain):
        if self.subgraphs is None:
            return _rms_norm(self.chain, x, gain)
        inner, ends = (
            Chain(Tensor("rms_norm", ())),
            [Tensor("x", x.shape), Tensor("gain", gain.shape)],
        )
        self.subgraphs.append(Subgraph(ends, [_rms_norm(inner, *ends)], inner.ops, "odml.rms_norm"))
        attributes = bytes(flexbuffers.Dumps({"epsilon": 1e-6}))
        options = Composite(name="odml.rms_norm", composite_attributes=attributes)
        result, callees = Tensor(f"{gain.name}_norm", x.shape), (len(self.subgraphs) - 1,)
        self.chain.ops.append(
            Op("STABLEHLO_COMPOSITE", [x, gain], [result], options, callees=callees)
        )
        return result

    def body(self, positions, mask):
        chain, weights, shape = self.chain, self.weights, (self.length, self.weights.width)
        rows = self.add(
            "EMBEDDING_LOOKUP", [chain.shaped(self.tokens, self.length), weights.table], shape
        )
        places = self.add("EMBEDDING_LOOKUP", [positions, weights.places], shape)
        x = chain.shaped(chain.apply("ADD", rows, places), 1, *shape)
        for index, block in enumerate(weights.blocks):
            read = self.attention(self.norm(x, block["before"]), index, positions, mask)
            x = chain.apply("ADD", x, self.dense(read, block["o"]))
            normed = self.norm(x, block["between"])
            gate = self.dense(normed, block["gate"])
            gate = chain.apply("MUL", gate, chain.apply("LOGISTIC", gate))
            gated = chain.apply("MUL", gate, self.dense(normed, block["up"]))
            x = chain.apply("ADD", x, self.dense(gated, block["down"]))
        return x

    def logits(self, x):
        return self.dense(self.norm(x, self.weights.last_gain), self.weights.table)

    def attention(self, x, index, positions, mask):
        chain, heads, block = self.chain, self.weights.heads, self.weights.blocks[index]
        split = (chain.shaped(self.dense(x, block[n]), 1, self.length, heads, HEAD) for n in "qkv")
        q, k, v = (chain.transposed(tensor, 0, 2, 1, 3) for tensor in split)
        if self.slots:
            k = self.written(f"kv_cache_k_{index}", k, positions)
            v = self.written(f"kv_cache_v_{index}", v, positions)
        shape = 1, heads, self.length, k.shape[2]
        scores = self.add("BATCH_MATMUL", [q, k], shape, BatchMatMul(adj_y=True))
        scores = chain.apply("ADD", chain.with_number("MUL", scores, HEAD**-0.5), mask)
        shares = self.add("SOFTMAX", [scores], shape, Softmax())
        read = self.add("BATCH_MATMUL", [shares, v], q.shape, BatchMatMul())
        return chain.shaped(chain.transposed(read, 0, 2, 1, 3), *x.shape)

    def written(self, name, update, positions):
        old = Tensor(name, (1, self.weights.heads, self.slots, HEAD))
        first, zero = (
            self.chain.moved("SLICE", positions, [[0], [1]], [1]),
            Tensor.constant("zero", [0], "int32"),
        )
        start = self.add("PACK", [zero, zero, first, zero], (4, 1), Pack(values_count=4), "int32")
        self.caches[name] = (
            old,
            self.add("DYNAMIC_UPDATE_SLICE", [old, update, self.chain.shaped(start, 4)], old.shape),
        )
        return self.caches[name][1]


def _rms_norm(chain, x, gain):
    squares, shape = chain.apply("MUL", x, x), (*x.shape[:-1], 1)
    mean = chain.moved("MEAN", squares, [[2]], shape, Reducer(keep_dims=True))
    scale = chain.apply("RSQRT", chain.with_number("ADD", mean, 1e-6))
    return chain.apply("MUL", chain.apply("MUL", x, scale), gain)


def token_rows(count=96, length=16, seed=0):
    """Ids that are as unevenly frequent as words are."""
    shares = 1 / np.arange(3, VOCABULARY + 3)
    random = np.random.default_rng(seed)
    return random.choice(VOCABULARY, (count, length), p=shares / shares.sum()).astype(np.int32)
