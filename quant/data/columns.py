"""The rows that feed one input, as they are stored: across arrays, or as images."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from math import prod

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Preprocess
from quant.data.arrays import StoredArray
from quant.data.dataset import Part
from quant.data.images import ImageFile, ImageLayout
from quant.data.inputs import MAX_SAMPLE_BYTES, Input
from quant.data.matching import shape_error, shown
from quant.data.scratch import Scratch
from quant.ir.graph import Shape
from quant.ir.grid import Array


class ArrayColumn:
    """Each array holds rows along its axis 0 or, if there are several, may be one row.

    An iterable's items are batches of rows where they fit no other way.
    """

    def __init__(self, arrays: list[StoredArray], wanted: Input, scratch: Scratch) -> None:
        self.arrays, self.scratch = arrays, scratch
        self.in_batches = all(a.is_iterated and _split(a, 2, wanted) for a in arrays) and not all(
            self._plain_rows(array, wanted) for array in arrays
        )
        counts, self.shapes = zip(*(self._rows(array, wanted) for array in arrays), strict=True)
        self.starts = [0, *accumulate(counts)]
        self.count: int = self.starts[-1]
        self.rows_per_sample = wanted.rows_per_sample(self.shapes[0])
        if not self.count:
            raise shape_error(wanted, arrays)
        if self.rows_per_sample > 1 and len(set(self.shapes)) > 1:
            odd = next(a for a, s in zip(arrays, self.shapes, strict=True) if s != self.shapes[0])
            raise shape_error(wanted, [odd, arrays[0]])
        raw = next((array for array in arrays if array.dtype.kind in "iu"), None)
        self.raw = raw and f"the integer array {shown(raw)}"
        self.is_pixels = all(array.dtype == np.uint8 for array in arrays)

    def _rows(self, array: StoredArray, wanted: Input) -> tuple[int, Shape]:
        if not array.is_numeric or (array.dtype.kind == "c" and wanted.dtype.kind != "c"):
            held = "pickled objects, which are never loaded" if array.dtype.hasobject else "others"
            raise InputError(
                "bad_data",
                f"Input {wanted} needs real numbers, and {shown(array)} holds {held}. Save "
                f"np.stack(samples).astype('{wanted.dtype}'), or a .npy file per sample.",
            )
        rows = _split(array, 2, wanted) if self.in_batches else self._plain_rows(array, wanted)
        if rows is None:
            raise shape_error(wanted, [array])
        count, shape = rows
        if not 0 < prod(shape) * wanted.dtype.itemsize <= MAX_SAMPLE_BYTES:
            raise InputError(
                "too_large",
                f"A sample of {shown(array)} for input {wanted} is empty or takes more than "
                f"{MAX_SAMPLE_BYTES:,} bytes, the limit. Axis 0 must count the samples.",
            )
        return count, shape

    def _plain_rows(self, array: StoredArray, wanted: Input) -> tuple[int, Shape] | None:
        return _split(array, 1, wanted) or (_split(array, 0, wanted) if self.arrays[1:] else None)

    def prepare(self) -> None:
        for array in self.arrays:
            array.prepare(self.scratch)

    def read(self, row: int) -> Array:
        place = bisect_right(self.starts, row) - 1
        return self.arrays[place].read(row - self.starts[place], self.shapes[place])

    def origin(self, row: int) -> str:
        place = bisect_right(self.starts, row) - 1
        return f"sample {row - self.starts[place]} of {self.arrays[place].name!r}"


def _split(array: StoredArray, axes: int, wanted: Input) -> tuple[int, Shape] | None:
    """The count and the shape of the rows, if so many leading axes count them."""
    shape = wanted.fit(array.shape[axes:]) if len(array.shape) >= axes else None
    return None if shape is None else (prod(array.shape[:axes]), shape)


class ImageColumn:
    """An image is decoded when it is first read, and its pixels are kept in a scratch file."""

    def __init__(
        self, images: list[ImageFile], wanted: Input, preprocess: Preprocess, scratch: Scratch
    ) -> None:
        if (layout := ImageLayout.of(wanted.shape)) is None:
            raise InputError(
                "shape_mismatch",
                f"The data is images, and input {wanted} does not take any: it would be "
                "[1, height, width, 1, 3 or 4 channels]. Give this model's own inputs as a .npz.",
            )
        self.images, self.layout, self.preprocess, self.scratch = (
            images,
            layout,
            preprocess,
            scratch,
        )
        by_depth = {image.is_deep: image for image in images}
        if len(by_depth) > 1:
            raise InputError(
                "bad_data",
                f"The image {shown(by_depth[True])} has 16 bits and {shown(by_depth[False])} has "
                "8, so no one scale suits both. Save them all at the same depth.",
            )
        self.is_pixels = True not in by_depth  # of 8 bits, which a model's metadata speaks of
        self.raw = "images" if self.is_pixels else "16-bit images, with values up to 65535"
        self.count = len(images)
        self.rows_per_sample = wanted.batch if layout.rank == 4 else 1
        self.decoded: list[StoredArray | None] = [None] * len(images)

    def prepare(self) -> None:
        """There is nothing to do ahead: the engine may not ask for every image."""

    def read(self, row: int) -> Array:
        if kept := self.decoded[row]:
            return kept.read(0, kept.shape)
        pixels = self.images[row].decode(self.layout, self.preprocess)
        path, offset = self.scratch.append([pixels.tobytes()])
        self.decoded[row] = StoredArray("image", pixels.dtype, pixels.shape, path, offset)
        return pixels.copy()

    def origin(self, row: int) -> str:
        return f"the image {shown(self.images[row])}"


Column = ArrayColumn | ImageColumn


def column_of(parts: list[Part], wanted: Input, preprocess: Preprocess, scratch: Scratch) -> Column:
    arrays = [part for part in parts if isinstance(part, StoredArray)]
    images = [part for part in parts if isinstance(part, ImageFile)]
    if len(images) > len(arrays):
        return ImageColumn(images, wanted, preprocess, scratch)
    return ArrayColumn(arrays, wanted, scratch)
