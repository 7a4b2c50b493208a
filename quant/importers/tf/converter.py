"""Turns a frozen program into a float model, with TensorFlow's converter."""

from __future__ import annotations

import re
from dataclasses import replace
from types import SimpleNamespace

import tensorflow as tf
from flatbuffers import flexbuffers
from tensorflow.lite.python.convert import convert_graphdef
from tensorflow.lite.python.convert_phase import ConverterError

from quant.api.errors import InputError
from quant.backends.litert.reader import read
from quant.importers.tf.graphs import DETECTION_OP, Program, split
from quant.importers.tf.marking import MARKER
from quant.ir.graph import Model
from quant.ir.grid import TrainedGrid

MAX_GRAPH_BYTES = (1 << 31) - (1 << 24)  # a protocol buffer ends at 2 GiB

# The custom ops that LiteRT has kernels for.
_RUNNABLE = (DETECTION_OP, "Mfcc", "AudioSpectrogram")


def convert(program: Program, grids: list[TrainedGrid]) -> Model:
    """The ends keep their order. Markers become FAKE_QUANT ops, and `grids` gets their axes."""
    inputs = []
    for tensor in program.inputs.values():
        node = program.nodes[split(tensor)[0]]
        shape = tf.TensorShape(node.attr["shape"].shape)
        inputs.append(SimpleNamespace(name=node.name, dtype=program.type_of(tensor), shape=shape))
    outputs = [
        SimpleNamespace(name=program.add(f"output_{i}", "Identity", [t], T=program.type_of(t)))
        for i, t in enumerate(program.outputs.values())
    ]
    try:
        content = convert_graphdef(
            program.graph_def(),
            inputs,
            outputs,
            allow_custom_ops=True,
            # A factor on a dense layer's input would move into its weights, and off their grid.
            disable_fuse_mul_and_fc=bool(grids),
            default_to_single_batch_in_tensor_list_ops=True,
        )
    except ConverterError as error:
        is_open = not all(tensor.shape.is_fully_defined() for tensor in inputs)
        raise _not_converted(program.key, error, is_open) from None
    model = Model(read(content).subgraphs)
    for op in model.ops():
        if op.custom_code == MARKER:
            index = int(flexbuffers.Loads(op.custom_options)["op_name"])
            if (axis := grids[index].axis) is not None:
                grids[index] = replace(grids[index], axis=axis % max(len(op.input(0).shape), 1))
            op.kind, op.trained_grid = "FAKE_QUANT", grids[index]
            op.custom_code = op.custom_options = None
        elif op.kind == "CUSTOM" and op.custom_code not in _RUNNABLE:
            raise InputError(
                "unsupported_model",
                f"LiteRT has no kernel for the op {op.custom_code} at {op.name}. Replace it with "
                "ops that TFLite supports, or cut it off with the recipe's `inputs` or `outputs`.",
            )
    return model


def _not_converted(key: str, error: ConverterError, is_open: bool) -> InputError:
    first = error.errors[0].error_message if error.errors else str(error)
    cause = re.sub(r"<unknown>:0: (error|note): |loc\(.*?\): ", "", first).strip().splitlines()
    remedy = (
        "Set the open sizes of its inputs in `input_shapes`."
        if is_open
        else "Replace that op with ones that TFLite supports."
    )
    return InputError(
        "unsupported_model",
        f"TensorFlow cannot convert {key}: {''.join(cause[:1])[:400]}. {remedy}",
    )
