import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from quant.data import describe, images
from tests.quant.data.helpers import opened, refusal, stacked, taking, with_metadata

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
MODEL = taking(1, 6, 8, 3)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **options)


@pytest.mark.parametrize("kind", [None, "zip", "gztar"])
def test_nested_folders_with_stray_files(tmp_path, kind):
    folder = tmp_path / "photos"
    for name in ("a.PNG", "x/deep/b.png", "no_extension"):
        save(folder / name, format="PNG")
    (folder / "__MACOSX").mkdir()
    for stray in (".DS_Store", "__MACOSX/a.png", "._a.PNG", "Thumbs.db", "notes.txt", "index.csv"):
        (folder / stray).write_text("1")
    path = tmp_path / shutil.make_archive(tmp_path / "packed", kind, folder) if kind else folder
    assert_array_equal(stacked(path, MODEL, preprocess={}), [PIXELS] * 3)
    summary = describe(path)
    assert (summary.format, summary.arrays[0].shape) == ("images", [3, 6, 8, 3])


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.jpg"), ("RGBA", "a.png"), ("CMYK", "a.JPEG"), ("P", "a.png"), ("LA", "a.png")],
)
def test_colour_modes(tmp_path, mode, name):
    colour = (102, 102, 102) if mode.startswith("L") else (204, 102, 51)
    save(tmp_path / name, Image.new("RGB", (20, 30), colour).convert(mode))
    assert_allclose(stacked(tmp_path, MODEL, preprocess={})[0, 3, 3], colour, atol=3)


@pytest.mark.parametrize("shape", [(1, 6, 8), (1, 3, 4, 1), (1, 3, 12, 16)])
@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_sixteen_bit_grey_keeps_its_values(tmp_path, shape, resize):
    save(tmp_path / "a.png", Image.fromarray(np.full((6, 8), 4095, np.uint16)))
    assert (stacked(tmp_path, taking(*shape), preprocess={"resize": resize}) == 4095).all()


def test_sixteen_bit_grey_takes_no_scale_that_is_meant_for_eight(tmp_path):
    save(tmp_path / "a.png", Image.fromarray(np.full((6, 8), 4095, np.uint16)))
    assert "up to 65535" in refusal(tmp_path, with_metadata(taking(1, 6, 8, 1), 0, 255))
    save(tmp_path / "b.png", Image.new("L", (8, 6)))
    assert "the same depth" in refusal(tmp_path, taking(1, 6, 8), preprocess={"std": 255})


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a.png", Image.fromarray(np.rot90(PIXELS)), exif=exif)
    assert_array_equal(stacked(tmp_path, MODEL, preprocess={})[0], PIXELS)


def test_layouts_sizes_and_channel_order(tmp_path):
    save(tmp_path / "a.png")

    def read(*shape, **how):
        return stacked(tmp_path, taking(*shape), preprocess=how)[0]

    assert_array_equal(read(1, 3, 6, 8), PIXELS.transpose(2, 0, 1))
    assert_array_equal(read(-1, -1, -1, 3, channel_order="bgr"), PIXELS[..., ::-1])
    assert_array_equal(read(1, 6, 6, 3, resize="crop"), PIXELS[:, 1:7])
    assert_array_equal(read(1, 8, 8, 3, resize="pad"), np.pad(PIXELS, ((1, 1), (0, 0), (0, 0))))
    assert read(1, 10, 3, 1).shape == (10, 3, 1)
    assert "is 8x6" in refusal(tmp_path, taking(1, 5, 5, 3), preprocess={"resize": "none"})
    assert "does not take any" in refusal(tmp_path, taking(1, 144), preprocess={})


def test_scaling_is_asked_for_unless_the_model_says(tmp_path):
    save(tmp_path / "a.png")
    assert "needs_preprocess" in refusal(tmp_path, MODEL)
    assert_array_equal(stacked(tmp_path, taking(1, 6, 8, 3, dtype="uint8"))[0], PIXELS)
    stating = with_metadata(taking(1, 6, 8, 3), 128, 64)
    assert_array_equal(stacked(tmp_path, stating)[0], (PIXELS - 128.0) / 64)
    assert_array_equal(stacked(tmp_path, stating, preprocess={})[0], PIXELS)
    stating.metadata["TFLITE_METADATA"] = stating.metadata["TFLITE_METADATA"][:60]
    assert "needs_preprocess" in refusal(tmp_path, stating)


def test_an_image_is_decoded_once(tmp_path):
    save(tmp_path / "a.png")
    samples = opened(tmp_path, MODEL, preprocess={"std": 2})
    first = samples[0][0]
    (tmp_path / "a.png").unlink()
    assert_array_equal(samples[0][0], first)


def test_bad_images_are_named(tmp_path, monkeypatch):
    save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    for damaged in (b"", b"<html>", content[:100]):
        (tmp_path / "b.png").write_bytes(damaged)
        assert "'b.png'" in refusal(tmp_path, MODEL, preprocess={})
    monkeypatch.setattr(images, "MAX_PIXELS", 40)
    assert "'a.png' has more than 40 pixels" in refusal(tmp_path, MODEL, preprocess={})


@pytest.mark.parametrize(
    ("folders", "labels"), [("cat dog x", [0, 1, 2]), ("0 2", [0, 2]), ("day night", None)]
)
def test_class_folders_give_labels(tmp_path, folders, labels):
    for name in folders.split():
        save(tmp_path / name / "a.png")
    assert_array_equal(opened(tmp_path, MODEL, preprocess={}).labels, labels)


def test_a_folder_per_input(tmp_path):
    save(tmp_path / "left/0.png")
    save(tmp_path / "right/0.png", Image.new("RGB", (8, 6)))
    right, left = opened(tmp_path, taking(right=(1, 6, 8, 3), left=(1, 6, 8, 3)), preprocess={})[0]
    assert (right.max(), left.max()) == (0, PIXELS.max())
