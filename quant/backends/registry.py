"""Each target's backend."""

from __future__ import annotations

from quant.backends.backend import Backend
from quant.backends.ethos import U55, U85
from quant.backends.litert.table import LITERT
from quant.backends.micro import MICRO

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (LITERT, MICRO, U55, U85)}
