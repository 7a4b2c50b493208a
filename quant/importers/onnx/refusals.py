"""Why a node cannot be converted. Those that cannot be written are all named in one error."""

from __future__ import annotations

from collections import defaultdict

import onnx

from quant.api.errors import InputError

_MAX_LISTED = 40
_WAYS_OUT = {
    ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "com.microsoft.Dynamic"): (
        "The model was quantized dynamically: give the float model that it was made from."
    ),
    ("NonMaxSuppression",): "Export a detector without its non-maximum suppression.",
    ("com.microsoft",): "Ops from onnxruntime's optimizer are absent from the model as exported.",
    ("Random", "Bernoulli", "Multinomial"): "Make the noise an input of the model.",
}


class Unsupported(Exception):
    """The node cannot be written. The text completes "Conv ...", as in "with 4 spatial axes"."""


class Misfit(InputError):
    """A node cannot run on inputs of these shapes, on any runtime."""


class Refusals:
    def __init__(self) -> None:
        self.nodes: defaultdict[tuple[str, str], list[onnx.NodeProto]] = defaultdict(list)

    def add(self, kind: str, cause: str, node: onnx.NodeProto) -> None:
        self.nodes[kind, cause].append(node)

    def raise_any(self) -> None:
        if not self.nodes:
            return
        listed = [
            f"{kind} {cause}".strip()
            + f" (at {nodes[0].output[0]!r}{f' and {len(nodes) - 1} more' if nodes[1:] else ''})"
            for (kind, cause), nodes in self.nodes.items()
        ]
        ways = [
            way
            for kinds, way in _WAYS_OUT.items()
            if any(kind.startswith(kinds) for kind, _ in self.nodes)
        ]
        first = next(iter(self.nodes.values()))[0]
        example = f", such as {first.input[0]!r}" if first.input else ""
        ways.append(
            "To leave these ops to your application, export the model without them, or cut it "
            f"with the recipe's `outputs` or `inputs`, which take any tensor's name{example}."
        )
        raise InputError(
            "unsupported_model",
            f"These ONNX ops have no TFLite form: {'; '.join(listed[:_MAX_LISTED])}. "
            + " ".join(ways),
        )
