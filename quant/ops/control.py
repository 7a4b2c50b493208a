"""Calls, state, chance and plug-ins: ops whose results do not follow from their operands alone."""

from __future__ import annotations

from functools import partial

from quant.ir.options import Composite, Recurrent, VarHandle
from quant.ops.definition import OpDef

# It takes and gives float32, and its results are no grid's business: classes, counts and boxes.
DETECTOR = "TFLite_Detection_PostProcess"
# These have no definition of their own, and run in float as they are.
SELECTORS = (DETECTOR, "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "WHERE")

_opaque = partial(OpDef, shape=None, gradient=None)
_recurrent = partial(_opaque, options=Recurrent)

DEFINITIONS = {
    "WHILE": _opaque(roles=("loop",)),
    "IF": _opaque(roles=("branch",)),
    "CALL_ONCE": _opaque(roles=("initializer",)),
    "STABLEHLO_COMPOSITE": _opaque(options=Composite, roles=("composite",)),
    "VAR_HANDLE": _opaque(options=VarHandle),
    "READ_VARIABLE": _opaque(roles=("reads state",)),
    "ASSIGN_VARIABLE": _opaque(roles=("writes state",)),
    "CUSTOM": _opaque(roles=("impure", "reads bits", "needs codes")),
    **dict.fromkeys(
        ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "STABLEHLO_RNG_BIT_GENERATOR"),
        _opaque(roles=("impure",)),
    ),
    **dict.fromkeys(
        ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _recurrent(roles=("bulk weights", "needs codes"))
    ),
    **dict.fromkeys(
        (
            "RNN",
            "UNIDIRECTIONAL_SEQUENCE_RNN",
            "BIDIRECTIONAL_SEQUENCE_RNN",
            "BIDIRECTIONAL_SEQUENCE_LSTM",
        ),
        _recurrent(roles=("bulk weights",)),
    ),
    "SVDF": _recurrent(roles=("needs codes",)),
}
