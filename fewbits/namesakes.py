"""Lets a program have its own `quant` or `service` module, and use fewbits too."""

from __future__ import annotations

import importlib.util
import sys
import threading
import typing
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import msgspec

ROOT = Path(__file__).resolve().parent.parent

_lock = threading.RLock()
_set_aside: dict[str, dict[str, ModuleType]] = {}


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
        _resolve_annotations(package)
        _set_aside[package] = _remove(package)
        sys.modules.update(theirs)


def _load(package: str) -> ModuleType:
    spec = PathFinder.find_spec(package, [str(ROOT)])
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _modules(package: str) -> dict[str, ModuleType]:
    loaded = sys.modules.copy()
    return {name: module for name, module in loaded.items() if name.partition(".")[0] == package}


def _remove(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in _modules(package)}


def _resolve_annotations(package: str) -> None:
    """msgspec reads a struct's annotations on first use, by when its module would be gone."""
    for name, module in _modules(package).items():
        for value in vars(module).values():
            if isinstance(value, msgspec.StructMeta) and value.__module__ == name:
                value.__annotations__ = typing.get_type_hints(value, include_extras=True)
