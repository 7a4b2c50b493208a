"""Fourier transforms, as products with their basis: LiteRT's own FFT has no integer kernel."""

from __future__ import annotations

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.convolution import convolve
from quant.importers.onnx.ops.windows import Window
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor
from quant.ir.grid import Array

MAX_LENGTH = 4096  # the basis of a longer one would add over 64 MB to the file


def _basis(size: int, parts: int, length: int, onesided: bool, inverse: bool = False) -> Array:
    """For `size` values of one or two parts: an array [frequency, part, value, part]."""
    if max(size, length) > MAX_LENGTH:
        raise Unsupported(f"over more than {MAX_LENGTH} values")
    units = np.eye(size)[:, :, None] * np.array([1, 1j])[:parts]
    if inverse and onesided:
        return np.fft.irfft(units, length, axis=0)[:, None]
    spectra = (np.fft.ifft if inverse else np.fft.fft)(units, length, axis=0)
    spectra = spectra[: length // 2 + 1] if onesided else spectra
    return np.stack([spectra.real, spectra.imag], axis=1)


def _fourier(g: Builder, node: Node) -> Tensor:
    (axis,) = node.numbers("axis") or [-2]
    x, axis = g.move_axis(node.x, axis, -2), axis % len(node.x.shape)
    size, parts = x.shape[-2:]
    onesided, inverse = bool(node.attribute("onesided")), bool(node.attribute("inverse"))
    (length,) = node.numbers("dft_length") or [2 * (size - 1) if onesided and inverse else size]
    basis = _basis(size, parts, length, onesided, inverse)
    rows = g.dense(g.reshape(x, (-1, size * parts)), g.constant(basis.reshape(-1, size * parts)))
    return g.move_axis(g.reshape(rows, (*x.shape[:-2], *basis.shape[:2])), -2, axis)


def _short_time_fourier(g: Builder, node: Node) -> Tensor:
    x, window = g.reshape(node.x, (*node.x.shape[:2], -1)), node.optional(2)
    (length,) = window.shape if window else node.numbers("frame_length")
    basis = _basis(length, x.shape[2], length, bool(node.attribute("onesided")))
    filter = g.constant(basis.reshape(-1, length, x.shape[2]).transpose(0, 2, 1))
    frames = Window(x.shape[1], length, int(node.constant(1).item()))
    filter = g.mul(filter, window) if window else filter
    spectra = convolve(g, g.move_axis(x, 2, 1), filter, None, [frames])
    return g.reshape(g.move_axis(spectra, 1, 2), (x.shape[0], frames.count, -1, 2))


CONVERTERS = {
    "DFT": Converter(_fourier, floats=True, folds=False),
    "STFT": Converter(_short_time_fourier, floats=True, folds=False),
}
