"""A module as it runs for inference, and a flat signature for it. The caller's own is untouched."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fewbits.pytorch.grids import stand_in


def for_inference(module: Any) -> Any:
    """A copy in float32 on the CPU. It shares the parameters that are like that already."""
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    replacements = {}
    for name, part in module.named_modules():
        for value in (*part.parameters(False), *part.buffers(False), *vars(part).values()):
            if isinstance(value, torch.Tensor):  # deepcopy refuses those of weight_norm and pruning
                replacements[id(value)] = _on_cpu(value)
        if (other := stand_in(name, part)) is not None:
            replacements[id(part)] = other
    result = copy.deepcopy(module, replacements)
    if isinstance(result, torch.jit.ScriptModule):  # its tensors were copied in C++
        return result.cpu().float().eval()
    for part in result.modules():
        if isinstance(part, torch.fx.GraphModule):
            _leave_training(part)
    return _evaluating(result)


def _on_cpu(tensor: Any) -> Any:
    values = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(values, requires_grad=False)
    return values.clone()  # a forward pass may write to a buffer


def _evaluating(module: Any) -> Any:
    """`eval`, which layers such as LoRA's override, but which an exported graph refuses."""
    try:
        return module.eval()
    except NotImplementedError:
        for part in module.modules():
            part.training = False
        return module


def _leave_training(module: Any) -> None:
    """A captured graph holds the mode as an argument of its batch norms and dropouts."""
    for node in module.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        for place, argument in enumerate(schema.arguments[: len(node.args)] if schema else ()):
            if argument.name in ("training", "train"):
                node.update_arg(place, False)
    module.recompile()


class Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes tensors by position, and gives every tensor in the module's answer."""

    def __init__(self, model: Any, keywords: list[str | None]) -> None:
        super().__init__()
        self.model, self.keywords, self.training = model, keywords, False

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.named_outputs(*inputs).values())

    def named_outputs(self, *inputs: Any) -> dict[str, Any]:
        pairs = list(zip(self.keywords, inputs, strict=True))
        positional = [value for key, value in pairs if key is None]
        answer = self.model(*positional, **{key: value for key, value in pairs if key})
        return dict(_tensors(answer, "output" if _items(answer) is None else ""))


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    fields: Mapping[Any, Any] | None = getattr(value, "_asdict", lambda: None)()
    return vars(value) if hasattr(value, "__dataclass_fields__") else fields


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    items = dict(enumerate(value)) if isinstance(value, list | tuple) else {}
    for key, item in (_items(value) or items).items():
        yield from _tensors(item, f"{name}_{key}" if name else str(key))
