"""The typed attributes of ops. They mean what the fields of TFLite's schema.fbs do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Activation = Literal["NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"]
Padding = Literal["SAME", "VALID"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """An op's attributes. Change them with `dataclasses.replace`."""


@dataclass(frozen=True, kw_only=True)
class Opaque(Options):
    """Attributes that nothing reads, on their way from the reader to the writer."""

    description: str
    table: object = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class Fused(Options):
    activation: Activation = "NONE"


@dataclass(frozen=True, kw_only=True)
class Arithmetic(Fused):
    pot_scale_int16: bool = True  # ADD and SUB then assume that int16 scales are powers of two


@dataclass(frozen=True, kw_only=True)
class Weighted(Options):
    """How a kernel with integer weights treats its other operands."""

    bias_type: str = "float32"  # which stands for the usual one, given the activations
    asymmetric_inputs: bool = False  # when they are quantized at run time


@dataclass(frozen=True, kw_only=True)
class Windowed(Fused):
    padding: Padding = "SAME"
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1

    @property
    def strides(self) -> tuple[int, int]:
        return self.stride_h, self.stride_w

    @property
    def dilations(self) -> tuple[int, int]:
        return self.dilation_h, self.dilation_w


@dataclass(frozen=True, kw_only=True)
class Conv2D(Windowed, Weighted):
    """Also of TRANSPOSE_CONV, which has no dilation."""


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2D(Windowed):
    depth_multiplier: int = 1


@dataclass(frozen=True, kw_only=True)
class Conv3D(Windowed):
    stride_d: int = 1
    dilation_d: int = 1


@dataclass(frozen=True, kw_only=True)
class Pool2D(Windowed):
    """Pools have no dilation."""

    filter_height: int = 1
    filter_width: int = 1


@dataclass(frozen=True, kw_only=True)
class FullyConnected(Fused, Weighted):
    keep_num_dims: bool = False
    weights_format: int = 0


@dataclass(frozen=True, kw_only=True)
class BatchMatMul(Weighted):
    adj_x: bool = False
    adj_y: bool = False


@dataclass(frozen=True, kw_only=True)
class Recurrent(Weighted):
    activation: Activation = "NONE"  # the cell's own, which does not apply to the result
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    time_major: bool = False
    merge_outputs: bool = False
    diagonal_recurrent_tensors: bool = False
    kernel_type: int = 0  # of the single-step LSTM
    rank: int = 0  # of SVDF


@dataclass(frozen=True, kw_only=True)
class Concatenation(Fused):
    axis: int = 0


@dataclass(frozen=True, kw_only=True)
class Pack(Options):
    values_count: int = 0
    axis: int = 0


@dataclass(frozen=True, kw_only=True)
class Unpack(Options):
    num: int = 0
    axis: int = 0


@dataclass(frozen=True, kw_only=True)
class Split(Options):
    num_splits: int = 0


@dataclass(frozen=True, kw_only=True)
class Gather(Options):
    axis: int = 0
    batch_dims: int = 0


@dataclass(frozen=True, kw_only=True)
class OneHot(Options):
    axis: int = 0


@dataclass(frozen=True, kw_only=True)
class StridedSlice(Options):
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False


@dataclass(frozen=True, kw_only=True)
class Squeeze(Options):
    squeeze_dims: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class MirrorPad(Options):
    mode: Literal["REFLECT", "SYMMETRIC"] = "REFLECT"


@dataclass(frozen=True, kw_only=True)
class Blocks(Options):
    """Of DEPTH_TO_SPACE and SPACE_TO_DEPTH."""

    block_size: int = 0


@dataclass(frozen=True, kw_only=True)
class Resize(Options):
    align_corners: bool = False
    half_pixel_centers: bool = False


@dataclass(frozen=True, kw_only=True)
class Reducer(Options):
    keep_dims: bool = False


@dataclass(frozen=True, kw_only=True)
class Cumsum(Options):
    exclusive: bool = False
    reverse: bool = False


@dataclass(frozen=True, kw_only=True)
class IndexType(Options):
    """Of ARG_MAX, ARG_MIN and SHAPE."""

    output_type: str = "int32"


@dataclass(frozen=True, kw_only=True)
class Softmax(Options):
    beta: float = 1.0


@dataclass(frozen=True, kw_only=True)
class LocalResponseNormalization(Options):
    radius: int = 0
    bias: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Options):
    centred: bool = True
    epsilon: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Attention(Options):
    beta: float = 1.0
    adj_y: bool = False  # the values are transposed


@dataclass(frozen=True, kw_only=True)
class LeakyRelu(Options):
    alpha: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Gelu(Options):
    approximate: bool = False


@dataclass(frozen=True, kw_only=True)
class FakeQuant(Options):
    """Of the builtin op. The importer turns it into a trained grid."""

    min: float = 0.0
    max: float = 0.0
    num_bits: int = 0
    narrow_range: bool = False


@dataclass(frozen=True, kw_only=True)
class VarHandle(Options):
    container: str | None = None
    shared_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Composite(Options):
    name: str | None = None
    composite_attributes: bytes | None = None  # a flexbuffer
    composite_attributes_format: int = 0
    version: int = 0
