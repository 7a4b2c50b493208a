"""`pytest -m quick`: the engine's tests that need no TensorFlow, server or browser."""

from pathlib import Path

import pytest

ENGINE = Path(__file__).parent / "quant"
NOT_QUICK = [
    ENGINE / part for part in ("check", "constructs/test_keras.py", "importers", "process")
]


def is_quick(path):
    return path.is_relative_to(ENGINE) and not any(map(path.is_relative_to, NOT_QUICK))


def pytest_ignore_collect(collection_path, config):
    """Collecting the others would import TensorFlow, which takes longer than most tests."""
    leads_there = ENGINE.is_relative_to(collection_path) or is_quick(collection_path)
    return True if config.option.markexpr == "quick" and not leads_there else None


def pytest_itemcollected(item):
    if is_quick(item.path):
        item.add_marker(pytest.mark.quick)
