"""Draws over a sample."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from quant.api.report import Panel
from quant.ir.grid import Array, Range

LONGER_SIDE = 384
MIN_SIDE = 12  # anything smaller is a table of features
# Okabe and Ito's colours, which people with colour blindness tell apart too.
PALETTE = ("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#cc79a7", "#d55e00")
CHANGED = "#ff1f4b"


def as_planes(shape: Sequence[int]) -> tuple[int, ...] | None:
    """The sizes of one image without those of 1, if it is grey or has three or four colours."""
    sizes = tuple(size for size in shape if size != 1)
    sides = [size for size in sizes if size not in (3, 4)]
    is_image = len(sides) == 2 and len(sizes) <= 3 and min(sides) >= MIN_SIDE
    return sizes if is_image and sizes[1] in sides else None


def image_of(values: Array, span: Range | None = None) -> Image.Image | None:
    """The values from `span[0]` to `span[1]`, or all that there are, go from black to white."""
    if values.dtype.kind not in "fiu" or not (sizes := as_planes(values.shape)):
        return None
    pixels = np.nan_to_num(values.reshape(sizes).astype(np.float64))
    if len(sizes) == 3:
        pixels = np.moveaxis(pixels, int(np.argmin(sizes)), -1)[..., :3]
    low, high = span or (pixels.min(), pixels.max())
    levels = np.clip((pixels - low) / (high - low or 1), 0, 1) * 255
    return Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")


def photo_of(inputs: Sequence[Array], is_bgr: bool) -> Image.Image | None:
    """The first input that is an image."""
    photo = next(filter(None, map(image_of, inputs)), None)
    return Image.merge("RGB", photo.split()[::-1]) if photo and is_bgr else photo


class Canvas:
    """Places are fractions of the width and the height."""

    def __init__(self, photo: Image.Image) -> None:
        zoom = LONGER_SIDE / max(photo.size)
        self.size = max(round(photo.width * zoom), 1), max(round(photo.height * zoom), 1)
        self.image = photo.resize(self.size, Image.Resampling.BICUBIC)

    def tint(self, where: Array, colour: str, strength: float) -> None:
        cover = Image.fromarray((where * (255 * strength)).astype(np.uint8))
        cover = cover.resize(self.size, Image.Resampling.BOX)
        self.image.paste(ImageColor.getrgb(colour), mask=cover)

    def box(self, corners: Array, colour: str, label: str) -> None:
        pixels = np.sort(np.clip(corners, 0, 1).reshape(2, 2), axis=0) * self.size
        ImageDraw.Draw(self.image).rectangle(pixels.ravel().tolist(), outline=colour, width=3)
        self._label(pixels[0, 0], pixels[0, 1], colour, label)

    def spot(self, centre: Array, colour: str, label: str = "") -> None:
        x, y = centre * self.size
        ImageDraw.Draw(self.image).circle((x, y), 6, colour, "black")
        if label:
            self._label(x + 10, y - 9, colour, label)

    def _label(self, x: float, y: float, colour: str, text: str) -> None:
        draw, font = ImageDraw.Draw(self.image), ImageFont.load_default(16)
        width, height = draw.textlength(text, font) + 6, 20
        x, y = min(x, self.size[0] - width), min(max(y, 0), self.size[1] - height)
        draw.rectangle((x, y, x + width, y + height), colour)
        draw.text((x + 3, y), text, "black", font)

    def panel(self, caption: str) -> Panel:
        file = io.BytesIO()
        self.image.save(file, "WEBP", quality=90, method=1)
        return Panel(file.getvalue(), caption)
