"""Ops that a file names and LiteRT lacks. Which it has depends on its build, so it is asked."""

from __future__ import annotations

import re
from pathlib import Path

from quant.api.errors import InputError
from quant.api.report import Refusal
from quant.backends.litert.runtime import RunError, Session
from quant.ir.graph import Model

# The words of Subgraph::OpPrepare, in LiteRT's core/subgraph.cc.
_UNRESOLVED = re.compile(r"unresolved custom op: (\S+)\.(?:\s|$)|Node number \d+ \((Flex\w+)\)")


def missing_kernels(path: Path, model: Model) -> list[Refusal]:
    """The ops of the first custom kind that keeps the file from loading."""
    custom = [op for op in model.ops() if op.custom_code]
    try:
        if custom:
            Session(path)
    except RunError as error:
        if name := _unresolved(error):
            cause, remedy = _cause_and_remedy(name)
            lacking = (op for op in custom if op.custom_code == name)
            return [Refusal(op=name, tensor=op.name, reason=cause, remedy=remedy) for op in lacking]
    return []


def does_not_run(error: RunError, which: str) -> InputError:
    """For a user's own file: `which` is "float" or "quantized"."""
    if name := _unresolved(error):
        cause, remedy = _cause_and_remedy(name)
        return InputError("model_does_not_run", f"The {which} model cannot run: {cause}. {remedy}")
    remedy = "If data was given, check that it suits the model; otherwise export the model again."
    return InputError(
        "model_does_not_run", f"LiteRT cannot run the {which} model: {error} {remedy}"
    )


def _unresolved(error: RunError) -> str | None:
    found = _UNRESOLVED.search(error.message)
    return (found[1] or found[2]) if found else None


def _cause_and_remedy(name: str) -> tuple[str, str]:
    remedy = "Replace it in the model with ops that TFLite has"
    if name.startswith("Flex"):
        cause = f"{name} is TensorFlow's own {name.removeprefix('Flex')}, which LiteRT lacks"
        return cause, f"{remedy}, and convert without SELECT_TF_OPS."
    cause = f"{name} is a custom op, whose kernel is no part of LiteRT"
    return cause, f"{remedy}, or export the model without that part."
