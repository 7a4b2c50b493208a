"""Image files, decoded once and brought to an input's size. Pillow is imported on first use."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Preprocess
from quant.data.formats import head
from quant.ir.grid import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
# A file with one of these names is an error, not a stray, if it cannot be decoded.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".heic")
_DEEP_GREY = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10\x00", re.DOTALL)  # bit depth, colour type
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(eq=False, slots=True)
class ImageFile:
    name: str
    suffix: str
    path: Path

    @property
    def is_deep(self) -> bool:
        """Whether it is a 16-bit grey PNG, as depth maps and scans are."""
        return bool(_DEEP_GREY.match(head(self.path, 26)))

    @property
    def shape(self) -> tuple[int, ...]:
        with self._opened() as image:
            return image.height, image.width, 3

    def decode(self, layout: ImageLayout, preprocess: Preprocess) -> Array:
        """The pixels in the input's shape, as uint8 or, if the image is deep, uint16."""
        from PIL import ImageOps

        with self._opened() as opened:
            ImageOps.exif_transpose(opened, in_place=True)
            image = _converted(opened, layout.channels)
        size = (
            image.width if layout.width < 0 else layout.width,
            image.height if layout.height < 0 else layout.height,
        )
        if image.size != size:
            if preprocess.resize == "none":
                raise InputError(
                    "bad_data",
                    f"The image {self.name + self.suffix!r} is {image.width}x{image.height}, and "
                    f"the input takes {size[0]}x{size[1]}. Set preprocess.resize to stretch, crop "
                    "or pad.",
                    "preprocess.resize",
                )
            image = _resized(image, size, preprocess.resize)
        pixels = _pixels(image, layout.channels)
        if preprocess.channel_order == "bgr" and layout.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
        if layout.channels_first:
            pixels = pixels.transpose(2, 0, 1)
        return pixels[None] if layout.rank == 4 else pixels

    @contextmanager
    def _opened(self) -> Iterator[Image]:
        from PIL import Image, UnidentifiedImageError

        try:
            with Image.open(self.path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
            return
        except Image.DecompressionBombError:
            problem = f"has more than {MAX_PIXELS:,} pixels, the limit. Scale it down"
        except UnidentifiedImageError:
            problem = f"is none of {', '.join(FORMATS)}, or is damaged. Convert or remove it"
        except (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error) as error:
            problem = f"is truncated or damaged ({error}). Replace or remove it"
        raise InputError("bad_data", f"The image {self.name + self.suffix!r} {problem}.")


@dataclass(frozen=True)
class ImageLayout:
    """Where an input keeps an image's axes. A side of -1 takes the image's own."""

    height: int
    width: int
    channels: int
    channels_first: bool
    rank: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> ImageLayout | None:
        if len(shape) == 3 and shape[0] in (1, -1) and shape[2] not in _MODES:
            return cls(shape[1], shape[2], 1, True, 3)  # grey, with no channel axis
        if len(shape) not in (3, 4) or 0 in shape:
            return None
        first, second, third = shape[-3:]
        if third in _MODES:
            return cls(first, second, third, False, len(shape))
        return cls(second, third, first, True, len(shape)) if first in _MODES else None


def _converted(image: Image, channels: int) -> Image:
    """16-bit grey becomes floats, the one deep mode that Pillow can resize and will not clip."""
    if image.mode.startswith("I"):
        return image.convert("F")
    return (image.convert("RGBA") if image.mode == "P" else image).convert(_MODES[channels])


def _pixels(image: Image, channels: int) -> Array:
    if image.mode != "F":
        return np.asarray(image).reshape(image.height, image.width, channels)
    pixels: Array = (
        np.rint(np.asarray(image)).astype(np.uint16)[..., None].repeat(channels, axis=-1)
    )
    pixels[..., 3:] = np.iinfo(np.uint16).max  # opaque
    return pixels


def _resized(image: Image, size: tuple[int, int], how: str) -> Image:
    from PIL import Image, ImageOps

    bilinear = Image.Resampling.BILINEAR
    if how == "crop":
        return ImageOps.fit(image, size, bilinear)
    if how == "stretch":
        return image.resize(size, bilinear)
    # ImageOps.pad fails on a strip so thin that a side rounds to nothing.
    ratio = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * ratio)) for side in image.size)
    padded = Image.new(image.mode, size)
    corner = (size[0] - width) // 2, (size[1] - height) // 2
    padded.paste(image.resize((width, height), bilinear), corner)
    return padded
