import gc
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.data import arrays, describe, open_samples
from quant.data.dataset import open_dataset
from quant.ir.graph import Model, Signature
from tests.quant.data.helpers import encoder, noise, npz, opened, refusal, stacked, taking

X = noise(12, 4, 5, 3)
MODEL = taking(1, 4, 5, 3)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "saved", [X, X[:, None], X.astype(">f8"), np.asfortranarray(X), X[..., None]], ids=range(5)
)
def test_every_form_of_an_array_gives_the_same_samples(tmp_path, save, saved):
    path = npz(tmp_path, save, anything=saved, names=np.array(["a"] * 12), y=np.arange(12) % 3)
    samples = opened(path, MODEL)
    with ThreadPoolExecutor(4) as pool:
        read = [sample[0] for sample in pool.map(samples.__getitem__, range(12))]
    assert_array_equal(np.stack(read), X[:, None], strict=True)
    assert all(values.flags.c_contiguous for values in read)
    assert samples.labels.tolist() == [0, 1, 2] * 4


@pytest.mark.parametrize("seed", range(20))
def test_fortran_order_is_undone_in_tiles_of_any_size(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(arrays, "BLOCK_BYTES", int(random.integers(4, 400)))
    x = noise(*random.integers(2, 12, random.integers(2, 5)))
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    assert_array_equal(stacked(tmp_path / "x.npy", taking(1, *x.shape[1:])), x)


@pytest.mark.parametrize("kind", [None, "zip", "gztar"])
@pytest.mark.parametrize("layout", ["x", "s{}", "x/{}", "{}/x", "batch_{}"])
def test_folders_and_archives_of_npy_files(tmp_path, kind, layout):
    pieces = {"x": [X], "batch_{}": [X[:5], X[5:10], X[10:]]}.get(layout, X)
    for index, piece in enumerate(pieces):
        path = tmp_path / "data" / f"{layout.format(index)}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, piece)
    np.save(tmp_path / "data/labels.npy", np.eye(3)[np.arange(12) % 3])
    (tmp_path / "data/._x.npy").write_bytes(b"junk")
    path = tmp_path / "data"
    if kind:
        path = tmp_path / shutil.make_archive(tmp_path / "packed", kind, tmp_path, "data")
    assert_array_equal(stacked(path, MODEL), X)
    assert opened(path, MODEL).labels.tolist() == [0, 1, 2] * 4


def test_a_folder_of_npz_samples_feeds_inputs_by_name(tmp_path):
    for index in range(11):
        np.savez(tmp_path / f"{index}.npz", b=[index + 0.5], a=[index, 0.0])
    samples = opened(tmp_path, taking(a=(1, 2), b=(1, 1)))
    assert [values.tolist() for values in samples[10]] == [[[10, 0]], [[10.5]]]


def test_statistics_beside_the_data_are_not_samples(tmp_path):
    assert len(opened(npz(tmp_path, data=X, mean=X[0], std=X[1]), MODEL)) == 12


def test_an_input_called_y_is_not_a_label(tmp_path):
    samples = opened(npz(tmp_path, x=noise(5), y=np.ones(5)), taking(x=(1,), y=(1,)))
    assert samples.labels is None
    assert samples[0][1].tolist() == [1]


def test_open_sizes_follow_the_data_and_a_fixed_batch_groups_rows(tmp_path):
    path = npz(tmp_path, x=X)
    assert opened(path, taking(-1, -1, -1, 3))[0][0].shape == (1, 4, 5, 3)
    batches = opened(path, taking(5, 4, 5, 3))
    assert_array_equal([sample[0] for sample in batches], [X[:5], X[5:10]])
    assert [note.code for note in batches.notes] == ["partial_batch"]


def test_preprocess_scales_raw_inputs_and_leaves_the_ready_ones(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    how = {"scale": 0.5, "mean": [1, 2, 3], "std": 4}
    expected = (pixels * 0.5 - [1, 2, 3]) / 4
    path = npz(tmp_path, image=pixels, speed=np.full(2, 7.0))
    image, speed = opened(path, taking(image=(1, 2, 2, 3), speed=(1, 1)), preprocess=how)[1]
    assert_allclose(image[0], expected[1])
    assert speed == 7
    path = npz(tmp_path, x=pixels.transpose(0, 3, 1, 2).astype(float))
    assert_allclose(
        stacked(path, taking(1, 3, 2, 2), preprocess=how), expected.transpose(0, 3, 1, 2)
    )
    assert "preprocess.mean" in refusal(path, taking(1, 3, 2, 2), preprocess={"mean": [1] * 5})


def spoiled(value):
    x = X.astype(float)
    x[7, 1, 2, 0] = value
    return x


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"x": X[:, :3]}, ["shape_mismatch", "'x'", "[samples, 4, 5, 3]", "[12, 3, 5, 3]"]),
        ({"x": X.transpose(0, 3, 1, 2)}, ["channels come first"]),
        ({"x": X[0]}, ["one sample"]),
        ({"x": X[:0]}, ["no samples"]),
        ({"x": X.reshape(3, 4, 4, 5, 3)}, ["in batches"]),
        ({"train": X, "test": X}, ["Several arrays fit", "'train'", "'test'"]),
        ({"arr_0": X, "arr_1": X}, ["Several arrays fit"]),
        ({"x": X.astype(np.uint8)}, ["needs_preprocess", "uint8"]),
        ({"x": spoiled(np.nan)}, ["sample 7 of 'x'", "NaN at [0, 1, 2, 0]"]),
        ({"x": spoiled(1e300)}, ["sample 7", "1e+300"]),
        ({"x": X.astype(object)}, ["pickled"]),
        ({"x": X.astype(complex)}, ["real numbers"]),
        ({}, ["holds no array"]),
    ],
)
def test_bad_arrays_say_what_was_expected_and_what_came(tmp_path, saved, words):
    message = refusal(npz(tmp_path, **saved), MODEL)
    assert all(word in message for word in words), message


def test_integer_inputs_take_only_what_they_can_hold(tmp_path):
    mask, ids = np.ones((4, 6), bool), np.full((4, 6), 49.0)
    path = npz(tmp_path, attention_mask=mask, ids=ids)
    assert_array_equal(opened(path, encoder())[0][1], ids[:1].astype(np.int32), strict=True)
    for bad, word in [
        (0.5, "whole"),
        (2.0**40, "whole"),
        (50, "ids_beyond_table"),
        (-1, "0 to 49"),
    ]:
        assert word in refusal(npz(tmp_path, attention_mask=mask, ids=ids * 0 + bad), encoder())
    assert "nothing for input 'attention_mask'" in refusal(npz(tmp_path, ids=ids), encoder())
    assert "3 for 'ids'" in refusal(npz(tmp_path, attention_mask=mask, ids=ids[1:]), encoder())


def test_ids_for_a_float_input_are_never_scaled(tmp_path):
    path = npz(tmp_path, attention_mask=np.ones((2, 6), int), ids=np.full((2, 6), 9))
    assert opened(path, encoder(dtype="float32"), preprocess={"std": 2})[0][1].max() == 9


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
def test_damaged_files_are_refused_or_read_right(tmp_path, save):
    path = npz(tmp_path, save, x=X) if save else tmp_path / "x.npy"
    if not save:
        np.save(path, X)
    content = path.read_bytes()
    for size in range(0, len(content), 149):
        path.write_bytes(content[:size])
        refusal(path, MODEL)
    for place in range(0, len(content) if save else 0, 31):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        try:
            assert_array_equal(stacked(path, MODEL), X)
        except InputError:
            continue


@pytest.mark.parametrize("labels", [np.arange(12), np.full(12, 0.5), np.zeros(5), ["a"] * 12])
def test_labels_that_are_no_classes_are_left_out_with_a_note(tmp_path, labels):
    samples = opened(npz(tmp_path, x=X, labels=labels), MODEL)
    assert samples.labels is None
    assert [note.code for note in samples.notes] == ["labels_unused"]


def test_each_signature_gets_its_own_data(tmp_path):
    graphs = [taking(1, size).subgraphs[0] for size in (2, 3)]
    model = Model(graphs, [Signature(key, i, {"x": 0}, {}) for i, key in enumerate(["a", "b"])])

    def counts(**saved):
        found = open_samples(npz(tmp_path, **saved), model, Recipe())
        return {index: len(samples) for index, samples in found.items()}

    assert counts(**{"a/x": noise(4, 2), "b/x": noise(5, 3)}) == {0: 4, 1: 5}
    assert counts(**{"a/x": noise(4, 2), "x": noise(5, 3)}) == {0: 4, 1: 5}
    assert counts(x=noise(5, 3)) == counts(other=noise(5, 3)) == {1: 5}
    with pytest.raises(InputError, match="none of the model's signatures"):
        counts(x=noise(5, 9))
    with pytest.raises(InputError, match=r"\[samples, 3\]"):
        counts(**{"a/x": noise(4, 2), "b/x": noise(5, 9)})


def test_a_compressed_array_is_never_whole_in_memory_and_leaves_no_file(tmp_path, monkeypatch):
    path = npz(tmp_path, np.savez_compressed, x=np.zeros((400, 10_000), np.float32))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    count = sum(1 for _ in opened(path, taking(1, 10_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gc.collect()
    assert (count, list(tmp_path.iterdir())) == (400, [path])
    assert peak < 4_000_000


def test_describe_lists_arrays(tmp_path):
    summary = describe(npz(tmp_path, x=X, classes=np.arange(100)))
    assert (summary.format, summary.samples) == ("npz", 12)
    assert [(a.name, a.shape) for a in summary.arrays] == [("classes", [100]), ("x", [12, 4, 5, 3])]


def test_a_folder_may_hold_more_files_than_a_process_may_open(tmp_path):
    for number, sample in enumerate(X):
        np.savez(tmp_path / f"{number}.npz", x=sample)
    before = psutil.Process().num_fds()
    dataset, samples = open_dataset(tmp_path), opened(tmp_path, MODEL)
    assert len(dataset.parts) == len(samples) == len(X)
    assert psutil.Process().num_fds() <= before + 1


@pytest.mark.parametrize("values", [X[:, :3], spoiled(np.nan)], ids=["on opening", "on reading"])
@pytest.mark.parametrize("role", ["data", "eval_data"])
def test_an_error_says_which_data_it_is_about(tmp_path, values, role):
    with pytest.raises(InputError) as caught:
        list(open_samples(npz(tmp_path, x=values), MODEL, Recipe(), role)[0])
    assert caught.value.field == role
    assert str(caught.value).count("In the evaluation data: ") == (role == "eval_data")
