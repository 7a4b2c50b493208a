"""Reads a SavedModel as data. Its loader is not used, because that runs ops from the file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.data.dataset import natural_order
from quant.importers.signatures import check_signature
from quant.importers.tf.graphs import Program
from quant.importers.tf.guard import SAVER_OPS, refuse_outside_ops
from quant.importers.tf.inlining import inline
from quant.ir.grid import Array
from quant.ir.inputs import DEFAULT_SIGNATURE

_INIT_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


def read_saved_model(folder: Path, recipe: Recipe) -> list[Program]:
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    if not saved.meta_graphs:
        raise InputError("bad_model", "The saved_model.pb holds no graph. Export the model again.")
    meta = min(saved.meta_graphs, key=lambda graph: list(graph.meta_info_def.tags) != ["serve"])
    _refuse_outside_ops(meta)

    keys = [key for key in meta.signature_def if key not in _INIT_SIGNATURES]
    if not keys:
        raise InputError(
            "bad_model",
            "The SavedModel has no signature, so nothing tells how to call it. Save it with "
            "`tf.saved_model.save(model, path, signatures=...)`.",
        )
    keys.sort(key=lambda key: (key != DEFAULT_SIGNATURE, key))
    check_signature(recipe, keys)
    values = _variables(folder, meta)
    programs = []
    for key in [recipe.signature] if recipe.signature else keys:
        signature = meta.signature_def[key]
        inputs, outputs = _tensors(signature.inputs), _tensors(signature.outputs)
        labels = outputs | inputs
        programs.append(
            Program.of(key, meta.graph_def, inputs, outputs, values=values, labels=labels)
        )
    return programs


def _tensors(ends: Any) -> dict[str, str]:
    """A signature is a map, so the names give the order: `output_2` comes before `output_10`."""
    for name, end in ends.items():
        if not end.name:
            raise InputError(
                "unsupported_model",
                f"The signature's {name} is sparse or ragged. Export one with dense tensors.",
            )
    return {name: ends[name].name for name in sorted(ends, key=natural_order)}


def _part(meta: Any, roots: list[str]) -> Program:
    part = Program.of("", meta.graph_def, {}, {}, effects=roots)
    part.prune()
    return part


def _refuse_outside_ops(meta: Any) -> None:
    refuse_outside_ops(Program.of("", meta.graph_def, {}, {}).all_nodes(), but=SAVER_OPS)
    roots = [end.name for s in meta.signature_def.values() for end in s.outputs.values()]
    roots += [op for name in _INIT_COLLECTIONS for op in meta.collection_def[name].node_list.value]
    refuse_outside_ops(_part(meta, roots).all_nodes())


def _variables(folder: Path, meta: Any) -> dict[str, Array]:
    """Each variable's value, found by reading which checkpoint entry the restore op gives it."""
    restore = _part(meta, [meta.saver_def.restore_op_name])
    inline(restore)
    entries = {}
    for node in restore.nodes.values():
        if node.op in ("Assign", "AssignVariableOp"):
            (variable, _), (reader, index) = map(restore.producer, node.input[:2])
            if reader.op == "RestoreV2":
                keys, parts = (
                    restore.producer(t)[0].attr["value"].tensor for t in reader.input[1:3]
                )
                entries[variable.name] = _item(keys, index), _item(parts, index)
    if not entries:
        return {}
    if not (folder / "variables" / "variables.index").is_file():
        raise InputError(
            "bad_model", "The SavedModel lacks its `variables` folder. Give the whole folder."
        )
    checkpoint = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    served = _part(
        meta, [end.name for s in meta.signature_def.values() for end in s.outputs.values()]
    )
    return {
        name: np.asarray(checkpoint.get_tensor(key))[_slices(part)]
        for name, (key, part) in entries.items()
        if name in served.nodes
    }


def _item(strings: Any, index: int) -> str:
    """A TensorProto repeats its last value, and holds none if all are empty."""
    values = strings.string_val or [b""]
    return str(values[min(index, len(values) - 1)].decode())


def _slices(part: str) -> tuple[Any, ...]:
    """A partitioned variable's part of an entry is written as `100 10 0,50:-`."""
    extents = [extent.split(",") for extent in part.rpartition(" ")[2].split(":") if extent]
    slices = [slice(int(e[0]), int(e[0]) + int(e[1])) if e[1:] else slice(None) for e in extents]
    return (*slices, ...)
