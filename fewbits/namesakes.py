"""Lets a program have its own `quant` or `service` module, and use fewbits too."""

from __future__ import annotations

import copyreg
import importlib.util
import sys
import threading
import typing
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("quant", "service", "workers", "migrations")

_lock = threading.RLock()
_set_aside: dict[str, dict[str, ModuleType]] = {}


class _OwnFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(ROOT)]) if name in PACKAGES else None


def hide_namesakes() -> None:
    """For a process that is ours alone: find our packages, whatever PYTHONPATH puts before them."""
    if _OwnFinder not in sys.meta_path:
        sys.meta_path.insert(0, _OwnFinder)


@contextmanager
def own_packages() -> Iterator[None]:
    """Imports in this block find our packages. After it, the names are the program's again."""
    with _lock, ExitStack() as stack:
        for package in ("quant", "service"):
            if not _finds_ours(package):
                stack.enter_context(_borrowed(package))
        yield


def _finds_ours(package: str) -> bool:
    if package in sys.modules:
        file = getattr(sys.modules[package], "__file__", None)
    else:
        file = getattr(importlib.util.find_spec(package), "origin", None)
    return file is not None and Path(file).resolve().parent == ROOT / package


@contextmanager
def _borrowed(package: str) -> Iterator[None]:
    theirs = _remove(package)
    sys.modules.update(_set_aside.get(package) or {package: _load(package)})
    try:
        yield
    finally:
        _detach(package)
        _set_aside[package] = _remove(package)
        sys.modules.update(theirs)


def _load(package: str) -> ModuleType:
    spec = _OwnFinder.find_spec(package)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _modules(package: str) -> dict[str, ModuleType]:
    loaded = sys.modules.copy()
    return {name: module for name, module in loaded.items() if name.partition(".")[0] == package}


def _remove(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in _modules(package)}


def _detach(package: str) -> None:
    """msgspec and pickle look up a class's module by name, by when that is the program's again."""
    import msgspec

    for name, module in _modules(package).items():
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == name:
                if issubclass(value, msgspec.Struct):
                    value.__annotations__ = typing.get_type_hints(value, include_extras=True)
                if issubclass(value, msgspec.Struct | Exception):
                    copyreg.pickle(value, _reduce)


def _reduce(value: Any) -> tuple[Any, ...]:
    home = type(value).__module__, type(value).__name__
    if isinstance(value, Exception):
        return _rebuild, (*home, value.args, {}), vars(value)
    return _rebuild, (*home, (), {name: getattr(value, name) for name in value.__struct_fields__})


def _rebuild(module: str, name: str, arguments: tuple[Any, ...], fields: dict[str, Any]) -> Any:
    # A pool unpickles in a thread, so borrow the names from the program only if it must be done.
    if not (home := _set_aside.get(module.partition(".")[0], {}).get(module)):
        with own_packages():
            home = importlib.import_module(module)
    return getattr(home, name)(*arguments, **fields)
