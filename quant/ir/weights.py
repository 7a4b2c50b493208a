"""The values of constants."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from quant.ir.grid import Array

_MIN_LAZY_SIZE = 1 << 20
_LAZY_KEPT = 2  # callers often look at a filter twice in a row, or at two in turn


class Weight:
    """Tensors that hold the same Weight share one buffer in the file. Never write into one."""

    def __init__(self, values: Array) -> None:
        self._stored = values
        self._derived: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()

    @property
    def values(self) -> Array:
        return self._stored

    def derived(self, key: Hashable, compute: Callable[[Array], Array]) -> Weight:
        """Another form of these values. All who ask with one key get the same, and so share it."""
        if (found := self._derived.get(key)) is None:
            found = self._derived[key] = Weight(compute(self.values))
        return found

    def widened(self, key: Hashable, decode: Callable[[Array], Array]) -> Weight:
        """Like `derived`, but large values stay in their stored type, and are decoded when read."""
        if self._stored.size < _MIN_LAZY_SIZE:
            return self.derived(key, decode)
        return self._derived.setdefault(key, _Lazy(self.values, decode))


class _Lazy(Weight):
    _recent: deque[tuple[_Lazy, Array]] = deque(maxlen=_LAZY_KEPT)  # noqa: RUF012

    def __init__(self, stored: Array, decode: Callable[[Array], Array]) -> None:
        super().__init__(stored)
        self._decode = decode

    @property
    def values(self) -> Array:
        for weight, values in tuple(self._recent):
            if weight is self:
                return values
        values = self._decode(self._stored)
        self._recent.append((self, values))
        return values
