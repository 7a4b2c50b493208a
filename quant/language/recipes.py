"""What `auto` means for a language model."""

from __future__ import annotations

from msgspec.structs import replace

from quant.api.recipe import Recipe
from quant.backends.registry import BACKENDS
from quant.ir.graph import Model
from quant.ops.roles import weights_of
from quant.plan.trained import is_trained

# The bits that a weight must have to spare for its block's 16-bit scale, with room for the graph.
_BITS_FOR_BLOCKS = {32: 4.65, 64: 4.4}


def language_recipe(recipe: Recipe, model: Model) -> Recipe:
    """A few channels of a language model's activations are too large for any fixed range."""
    in_float = {recipe.ends.input, recipe.ends.output} <= {"auto", "float32"}
    free = in_float and not (is_trained(model) or recipe.activations.num_bits)
    if recipe.scheme != "auto" or not free or not BACKENDS[recipe.target].runs_scheme("dynamic"):
        return recipe
    weights = recipe.weights
    if (weights.num_bits or 8) <= 4 and weights.per_axis:
        weights = replace(weights, block_size=32)
    elif recipe.goal:
        sizes = {found.weight: found.size for op in model.ops() if (found := weights_of(op))}
        bits = 8 * (recipe.goal.max_bytes or 1 << 60) / sum(sizes.values())
        block = next((block for block, least in _BITS_FOR_BLOCKS.items() if bits >= least), None)
        weights = replace(weights, block_size=block)
    return replace(recipe, scheme="dynamic", weights=weights)
