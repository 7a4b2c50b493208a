import numpy as np
import pytest

from quant.data import Samples
from quant.data.findings import MAX_LOOKED_AT, data_findings
from tests.quant.data.helpers import encoder, noise, taking, with_metadata

# Smooth like photographs, with colours that differ.
IMAGES = np.tanh(noise(40, 16, 16, 3).cumsum(1).cumsum(2) / 16)
MODEL = taking(1, 16, 16, 3)
IDS = np.random.default_rng(0).integers(0, 50, (40, 6))
MASK = (IDS > 10).astype(int)


def codes(model, data, eval_data=None):
    def samples(arrays):
        return {0: Samples(len(arrays[0]), lambda index: [x[index][None] for x in arrays])}

    found = data_findings(model, samples(data), eval_data and samples(eval_data))
    return [finding.code for finding in found]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (IMAGES, []),
        (noise(40, 16, 16, 3), []),
        (IMAGES[..., :1].repeat(3, -1), []),
        (IMAGES[:5], ["few_samples"]),
        (np.tile(IMAGES[:10], (50, 1, 1, 1)), ["duplicate_samples"]),
        (IMAGES.repeat(8, 0), ["duplicate_samples"]),
        (np.zeros_like(IMAGES), ["duplicate_samples", "constant_input"]),
        (IMAGES.transpose(0, 3, 1, 2).reshape(IMAGES.shape), ["channels_first"]),
    ],
)
def test_findings_on_one_dataset(images, expected):
    assert codes(MODEL, [images]) == expected


def test_scale_is_held_against_the_evaluation_data_and_the_metadata():
    raw, stating = (IMAGES + 1) * 127.5, with_metadata(taking(1, 16, 16, 3), 127.5, 127.5)
    assert codes(MODEL, [raw], [IMAGES]) == codes(MODEL, [IMAGES], [raw]) == ["data_scale"]
    assert codes(stating, [raw]) == ["data_scale"]
    assert codes(stating, [IMAGES], [IMAGES / 2]) == codes(MODEL, [raw]) == []


def test_swapped_inputs_and_ids_beyond_the_table():
    assert codes(encoder(), [MASK, IDS]) == []
    assert codes(encoder(), [IDS, MASK]) == ["swapped_inputs"]
    assert codes(encoder("ONE_HOT"), [MASK, IDS + 20]) == ["ids_beyond_table"]
    pair = [noise(40, 4), noise(40, 4) * 100]
    assert codes(taking(a=(1, 4), b=(1, 4)), pair, pair[::-1]) == ["swapped_inputs"]


def test_only_a_bounded_number_of_samples_is_read():
    read = []
    samples = Samples(10**9, lambda index: read.append(index) or [noise(1, 4, seed=index)])
    assert data_findings(taking(1, 4), {0: samples}, None) == []
    assert len(read) <= MAX_LOOKED_AT + 1
