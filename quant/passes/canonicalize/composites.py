"""Tells which composite ops stay whole, and are not replaced by their bodies."""

from __future__ import annotations

from quant.api.recipe import DEFAULT_RUNTIME, Recipe
from quant.backends.litert.releases import is_later
from quant.ir.graph import Op, Subgraph
from quant.ir.options import Composite
from quant.ops.roles import filter_of, weights_of


def runs_composites(recipe: Recipe) -> bool:
    """LiteRT's delegates have float kernels for them, without which attention is far slower."""
    is_too_old = is_later("litert-1.2", recipe.runtime or DEFAULT_RUNTIME)
    return recipe.target == "litert" and not is_too_old


def has_kernel(composite: Op, body: Subgraph) -> bool:
    """Whether it is one of LiteRT's own, of fixed size, and hides no weights from the plan."""
    own = (composite.options_as(Composite).name or "").startswith("odml.")
    sized = not any(t.open_shape for t in (*body.inputs, *composite.outputs))
    inside = any(op.callees or op.trained_grid or weights_of(op) for op in body.ops)
    passed = {
        inner
        for outer, inner in zip(composite.operands, body.inputs, strict=False)
        if outer.is_constant
    }
    multiplied = any(filter_of(op) and passed.intersection(op.operands) for op in body.ops)
    return own and sized and not (inside or multiplied)
