import numpy as np
import pytest

from quant.language.writing import write_row
from testkit.language_models import Transformer
from tests.quant.language.jobs import BLOCKS, codes, divergence, job

WEIGHTS = Transformer(hidden=256)


def test_every_token_of_a_phrase_follows_from_the_one_before():
    def counting(ids):
        return 50 * np.eye(100, dtype=np.float32)[(ids + 1) % 100]

    row = write_row(counting, 21, 100, start=[7], seed=0, phrase=5)
    assert row[:6].tolist() == [7, 8, 9, 10, 11, 12]
    assert (np.diff(row[1:].reshape(4, 5)) % 100 == 1).all()


@pytest.mark.parametrize("model", [WEIGHTS.plain(), WEIGHTS.cached()], ids=["plain", "cached"])
def test_with_no_data_a_model_fits_and_judges_on_what_it_writes(tmp_path, model):
    report, content = job(tmp_path, model, **BLOCKS)
    nearest, rounded = job(tmp_path, model, **BLOCKS, effort="fast")
    assert divergence(model, content) < divergence(model, rounded) / 2
    assert report.checked_on.source == nearest.checked_on.source == "self_written"
    assert report.loss < nearest.loss / 2
    assert "self_written" in codes(report)


def test_a_model_that_sees_later_tokens_writes_nothing(tmp_path):
    report, _ = job(tmp_path, WEIGHTS.plain(causal=False))
    assert report.checked_on.source == "synthetic"
