"""Nothing leaves that breaks the contract, or that either set of kernels refuses."""

from __future__ import annotations

from pathlib import Path

from quant.api.errors import FewbitsError
from quant.backends.litert.runtime import RunError, Session, default_kernels, to_stored
from quant.check.contract import violations
from quant.data.workload import Calls
from quant.ir.graph import Model, Subgraph
from quant.ops.roles import multiplications

# The builtin kernel for block scales is a plain loop, which takes about a second for these.
# Past them it is only prepared, which is where it refuses what it cannot do.
_MAX_BLOCK_MULTIPLICATIONS = 2.5e8


def not_sound(cause: str) -> FewbitsError:
    return FewbitsError(
        "check_failed",
        f"The quantized model failed its check, so no file was written. {cause} "
        "An override with scheme float32 for that op avoids this; please report it too.",
    )


def check_contract(quantized: Model) -> None:
    if broken := violations(quantized):
        raise not_sound(f"{broken[0].op} at {broken[0].tensor}: {broken[0].reason}.")


def check_builtin_kernels(path: Path, quantized: Model, calls: Calls) -> None:
    """Measurements run on XNNPACK, which a phone may lack. A custom op may exist only there."""
    if default_kernels(quantized) != "xnnpack" or any(op.custom_code for op in quantized.ops()):
        return
    try:
        for entry in quantized.entries():
            session = Session(path, "builtin", entry.index)
            if _block_multiplications(entry.subgraph) < _MAX_BLOCK_MULTIPLICATIONS:
                session.run(list(map(to_stored, calls[entry.key][0], entry.subgraph.inputs)))
    except RunError as error:
        raise not_sound(str(error)) from None


def _block_multiplications(subgraph: Subgraph) -> int:
    blocked = (op for op in subgraph.ops if any(t.grid and t.grid.block for t in op.operands))
    return sum(map(multiplications, blocked))
