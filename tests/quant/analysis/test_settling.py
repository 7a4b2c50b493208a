"""At effort fast, a costly model stops calibrating once its ranges have settled."""

import numpy as np
import pytest

from quant.analysis import settling
from testkit.builder import small_classifier


def samples_taken(ends):
    watcher = settling.Settling(small_classifier().subgraphs[0])
    return next((count for count, row in enumerate(ends, 1) if watcher.has_settled(row)), len(ends))


@pytest.fixture
def ends():
    return np.random.default_rng(0).uniform(0.9, 1, (200, 2, 10))


def test_a_cheap_model_sees_every_sample(ends):
    assert samples_taken(ends) == 200


def test_a_costly_one_goes_on_while_any_range_grows(ends, monkeypatch):
    monkeypatch.setattr(settling, "_FREE_WORK", 0)
    assert samples_taken(ends) == 32
    ends[20, 1, 3], ends[40, 0, 7] = 5, 5
    assert samples_taken(ends) == 64
