"""Typed options, to and from the tables of the schema."""

from __future__ import annotations

import copy
import re
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as generated

from quant.backends.litert.schema import OP_CODES, TYPE_CODES, numbers_of
from quant.ir import options as typed
from quant.ir.graph import Op
from quant.ir.options import Options
from quant.ops.registry import OPS

_TABLES = {name.lower(): table for name, table in vars(generated).items()}
# A table is named after its op or, if several ops share it, as their typed options are. Not these.
_ODD_NAMES = {"L2_NORMALIZATION": "L2Norm", "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN"}


def _table_of(kind: str, options: type[Options] | None) -> Any:
    own = _ODD_NAMES.get(kind, kind).replace("_", "")
    names = (own, options.__name__) if options else (own,)
    return next(filter(None, (_TABLES.get(f"{name}OptionsT".lower()) for name in names)))


# The table and the typed options of each op whose options or callees the engine reads.
_BY_KIND: dict[str, tuple[Any, Any]] = {
    kind: (_table_of(kind, row.options), row.options)
    for kind, row in OPS.items()
    if kind in OP_CODES and (row.options or {"loop", "branch", "initializer"} & {*row.roles})
}
# Our names for fields, where they are not the schema's in snake case.
_RENAMED = {
    "asymmetricQuantizeInputs": "asymmetric_inputs",
    "dilationDFactor": "dilation_d",
    "dilationHFactor": "dilation_h",
    "dilationWFactor": "dilation_w",
    "fusedActivationFunction": "activation",
    "outType": "output_type",
    "quantizedBiasType": "bias_type",
}
_ENUMS = {
    "activation": numbers_of(generated.ActivationFunctionType),
    "bias_type": TYPE_CODES,
    "mode": numbers_of(generated.MirrorPadMode),
    "output_type": TYPE_CODES,
    "padding": numbers_of(generated.Padding),
}
_ENUM_NAMES = {name: {code: word for word, code in row.items()} for name, row in _ENUMS.items()}
# The fields that hold the subgraphs that an op runs, in the order of `Op.callees`.
_CALLEE_FIELDS = (
    "condSubgraphIndex",
    "bodySubgraphIndex",
    "thenSubgraphIndex",
    "elseSubgraphIndex",
    "initSubgraphIndex",
    "decompositionSubgraphIndex",
    "comparatorSubgraphIndex",
    "updateComputationSubgraphIndex",
    "branchSubgraphIndices",
)
# With no table their kernels read zeros, which differ from the typed defaults.
_ZEROS_MATTER = (typed.Windowed, typed.Softmax)


@cache
def _field_names(table: Any, options: Any) -> dict[str, str]:
    """Our name for each of the table's fields that the typed options have."""
    ours = {field.name for field in fields(options)}
    names = {
        name: _RENAMED.get(name) or re.sub("[A-Z]", r"_\g<0>", name).lower()
        for name in vars(table())
    }
    return {theirs: name for theirs, name in names.items() if name in ours}


def callees_in(table: Any) -> tuple[int, ...]:
    found = (getattr(table, name, None) for name in _CALLEE_FIELDS)
    return tuple(int(i) for indices in found if indices is not None for i in np.ravel(indices))


def read_options(kind: str, table: Any) -> Options | None:
    if kind not in _BY_KIND:
        values = table and [np.ravel(value).tolist() for value in vars(table).values()]
        return table and typed.Opaque(description=repr(values), table=table)
    wanted, options = _BY_KIND[kind]
    if not isinstance(table, wanted):  # kernels ignore another op's table
        table = wanted() if options and issubclass(options, _ZEROS_MATTER) else None
    if table is None or options is None:
        return None
    names = _field_names(wanted, options).items()
    read: Options = options(**{name: _read(name, getattr(table, theirs)) for theirs, name in names})
    return read


def _read(name: str, value: Any) -> Any:
    if name in _ENUMS:
        return _ENUM_NAMES[name][value]
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else tuple(value.tolist())
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def options_table(op: Op) -> Any:
    """The generated object for the op's options and callees, or None."""
    if op.options is None and not op.callees:
        return None
    if isinstance(op.options, typed.Opaque):
        table = copy.copy(op.options.table)
    else:
        table = _BY_KIND[op.kind][0]()
        if op.options is not None:
            types: tuple[type, type] = type(table), type(op.options)
            for theirs, name in _field_names(*types).items():
                setattr(table, theirs, _written(name, getattr(op.options, name)))
    left = list(op.callees)
    for name in (name for name in _CALLEE_FIELDS if left and hasattr(table, name)):
        setattr(table, name, left if name.endswith("Indices") else left.pop(0))
    return table


def _written(name: str, value: Any) -> Any:
    if name in _ENUMS:
        return _ENUMS[name][value]
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return np.array(value, np.int32) if isinstance(value, tuple) else value
