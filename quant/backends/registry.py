"""Each target's backend."""

from __future__ import annotations

from functools import cache

from quant.api.recipe import Recipe, Runtime
from quant.backends import gpu
from quant.backends.backend import Backend
from quant.backends.ethos import U55, U85
from quant.backends.litert import releases
from quant.backends.litert.table import LITERT
from quant.backends.micro import MICRO

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (LITERT, gpu.GPU, MICRO, U55, U85)
}


def backend_for(recipe: Recipe) -> Backend:
    """The target's table, without the forms that are too new for the recipe's runtime."""
    return _as_of(recipe.target, recipe.runtime)


@cache
def _as_of(target: str, runtime: Runtime | None) -> Backend:
    backend = BACKENDS[target]
    if not backend.has_releases:
        return backend
    rows = releases.FORMS + (gpu.FORMS if backend is gpu.GPU else ())
    return backend.limited(releases.limits_for(runtime, rows))
