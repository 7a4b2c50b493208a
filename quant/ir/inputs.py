"""The names by which users know a model's inputs, and the sizes that those can take."""

from __future__ import annotations

from dataclasses import replace

from quant.api.errors import InputError
from quant.ir.graph import Shape, Tensor

DEFAULT_SIGNATURE = "serving_default"


def input_keys(name: str, tensor_name: str) -> tuple[str, ...]:
    """The signature's name, the tensor's, and that without what TensorFlow's converter adds."""
    bare = tensor_name.removeprefix(f"{DEFAULT_SIGNATURE}_").removesuffix(":0")
    return tuple(dict.fromkeys([name, tensor_name, bare]))


def fits(declared: Shape, shape: Shape) -> bool:
    """Whether the two differ only where the declared size is -1."""
    sides = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(old in (-1, new) for old, new in sides)


def with_single_batch(tensor: Tensor) -> Tensor:
    """An input with one axis may well be a signal, so that axis stays open."""
    if not tensor.open_shape or tensor.open_shape[0] != -1 or len(tensor.shape) < 2:
        return tensor
    rest = tensor.open_shape[1:]
    open_shape = (1, *rest) if -1 in rest else None
    return replace(tensor, shape=(1, *tensor.shape[1:]), open_shape=open_shape)


def bad_input_shapes(problem: str) -> InputError:
    return InputError("bad_recipe", f"Recipe field input_shapes: {problem}", "input_shapes")


def unknown_input(name: str, names: list[str]) -> InputError:
    return bad_input_shapes(f"the model has no input '{name}'. Its inputs are {', '.join(names)}.")


def misfit_shape(name: str, declared: Shape, shape: Shape) -> InputError:
    return bad_input_shapes(
        f"input '{name}' has the shape {list(declared)}, so it cannot be {list(shape)}. "
        "Give every axis, and change only those that are -1."
    )
