"""Pictures mark the place where the model saw something."""

import io

import numpy as np
import pytest
from PIL import Image, ImageColor

from quant.api.recipe import parse_recipe
from quant.api.requests import Quantize
from quant.engine import handle
from quant.evaluate.metrics.base import Part
from quant.evaluate.metrics.detections import Anchored, Detections, Listed
from quant.evaluate.pictures.canvas import CHANGED, PALETTE, image_of
from quant.evaluate.pictures.painters import painter_for
from quant.ir.options import Concatenation
from testkit.builder import Builder, write_case

HEIGHT, WIDTH = 32, 48
CORNERS = np.random.default_rng(0).integers((0, 0), (HEIGHT - 8, WIDTH - 8), (24, 2)) // 4 * 4


def squares():
    """Dark grey pictures, each with one bright square of 8 by 8."""
    samples = np.random.default_rng(0).uniform(0, 0.2, (len(CORNERS), HEIGHT, WIDTH, 1))
    for sample, (y, x) in zip(samples, CORNERS, strict=True):
        sample[y : y + 8, x : x + 8] += np.linspace(0.4, 0.8, 8)[:, None]
    return samples.astype(np.float32)


def brightness(net, x, size):
    """Logits that are positive where a window is bright."""
    weights = net.constant(np.full((1, size, size, 1), 20 / size**2))
    logits = net.conv(x, 1, size, size, weights=weights)
    net.ops[-1].inputs[2] = net.constant([-11.0])
    return logits


def pictures_of(folder, build, pictures=True, **recipe):
    net = Builder()
    model, data = write_case(folder, net.model(build(net, net.input([1, HEIGHT, WIDTH, 1]))))
    np.savez(data, x=squares())
    recipe = parse_recipe({"scheme": "w8a8", "effort": "fast"} | recipe)
    files = {"model": str(model), "data": str(data), "output": str(folder / "result.tflite")}
    request = Quantize(**files, eval_data=str(data), recipe=recipe, pictures=pictures, threads=1)
    return handle(request, lambda stage, fraction: None).pictures


def marks(panel, colour, size=(HEIGHT, WIDTH)):
    """The rows and columns, in the sample's pixels, that lean from grey to a colour."""
    pixels = np.asarray(Image.open(io.BytesIO(panel.image)), float)
    lean, hue = (v - np.mean(v, -1, keepdims=True) for v in (pixels, ImageColor.getrgb(colour)))
    return np.argwhere(lean @ hue > 0.4 * (hue @ hue)) * size / pixels.shape[:2]


def segmenter(net, x):
    return net.op("LOGISTIC", [brightness(net, x, 1)])


def test_a_mask_lies_over_its_sample_and_changed_pixels_are_red(tmp_path):
    assert pictures_of(tmp_path, segmenter, pictures=False) == []
    pictures = pictures_of(tmp_path, segmenter, activations={"num_bits": 3})
    assert len({picture.sample for picture in pictures}) == 4
    for picture in pictures:
        centre = CORNERS[picture.sample] + 4
        for panel, colour in ((picture.source, PALETTE[0]), (picture.quantized, CHANGED)):
            assert np.abs(marks(panel, colour) - centre).max() < 4.5
        assert not len(marks(picture.source, CHANGED))


def test_anchors_are_marked_at_their_cells(tmp_path):
    def detector(net, x):
        heads = [brightness(net, x, size) for size in (16, 2)]
        rows = [net.reshape(head, [1, head.size, 1]) for head in heads]
        return net.op("CONCATENATION", rows, opts=Concatenation(axis=1))

    pictures = pictures_of(tmp_path, detector)
    assert pictures
    for picture in pictures:
        middle = np.median(marks(picture.source, PALETTE[0]), axis=0)
        assert np.abs(middle - (CORNERS[picture.sample] + 4)).max() < 4


def test_an_image_that_a_model_makes_is_shown_itself(tmp_path):
    def doubler(net, x):
        return net.conv(x, 1, 1, weights=net.constant(np.full((1, 1, 1, 1), 2.0)))

    picture = pictures_of(tmp_path, doubler)[0]
    for panel in (picture.source, picture.quantized):
        shown = Image.open(io.BytesIO(panel.image)).convert("L").resize((WIDTH, HEIGHT))
        assert np.corrcoef(np.ravel(shown), squares()[picture.sample].ravel())[0, 1] > 0.95


@pytest.mark.parametrize("form", ["centres in pixels", "centres in fractions", "TensorFlow's"])
def test_boxes_are_drawn_where_they_are(form):
    """From x = 24 to 44 and y = 4 to 12."""
    if form == "TensorFlow's":
        outputs = [np.array([[4 / 32, 24 / 48, 12 / 32, 44 / 48]]), np.array([0.9])]
        decode = Listed(widths={0: 4, 1: 1}, count=None, score=4, others=(0, 1, 2, 3))
    else:
        units = 1 if "pixels" in form else (48, 32, 48, 32, 1)
        outputs = [np.array([[34, 8, 20, 8, 0.9]]) / units]
        columns = (Part(0, columns=np.array(some)) for some in ([0, 1, 2, 3], [4]))
        decode = Anchored(*columns, "centres", objectness=False)
    metric = Detections(
        kind="detections", extent=1.0, decode=decode, outputs=tuple(range(len(outputs)))
    )
    net = Builder()
    paint = painter_for(metric, net.model(net.input([1, 5])).subgraphs[0])
    source, quantized = paint(Image.new("RGB", (48, 32)), outputs, [0 * each for each in outputs])
    drawn = marks(source, PALETTE[0])
    assert [*drawn.min(axis=0), *drawn.max(axis=0)] == pytest.approx([4, 24, 12, 44], abs=0.5)
    assert (source.caption[:11], quantized.caption[:13]) == ("1 detection", "no detections")


def test_channels_first_gives_the_same_picture():
    pixels = np.random.default_rng(0).normal(size=(1, 16, 20, 3))
    assert image_of(pixels).tobytes() == image_of(pixels.transpose(0, 3, 1, 2)).tobytes()
    assert image_of(np.zeros((1, 128))) is None
