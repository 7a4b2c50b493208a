"""Names the files of PyTorch for what they are, from their first bytes and their members' names.

They hold pickles or bare weights. Neither is ever loaded, so each gets the lines that export it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NoReturn

from quant.api.errors import InputError


def _lines(load: str, options: str = "") -> str:
    export = f'torch.onnx.export(model, (example_input,), "model.onnx"{options})'
    return f"{load}; {export}"


# What the file is, and the Python that turns it into ONNX.
_SAVED = (
    "a PyTorch checkpoint (.pt, .pth), a pickle that is never loaded because it can run code",
    _lines('model = MyModel().eval(); model.load_state_dict(torch.load("model.pt"))'),
)
_SCRIPT = (
    "a TorchScript file (.pt), which is never loaded because it can run code",
    _lines('model = torch.jit.load("model.pt").eval()', ", dynamo=False"),
)
_PROGRAM = (
    "a torch.export program (.pt2), which is never loaded because its pickles can run code",
    'model = torch.export.load("model.pt2"); torch.onnx.export(model, (), "model.onnx")',
)
_WEIGHTS = (
    "a .safetensors file, which holds weights and no graph",
    _lines('model = MyModel().eval(); safetensors.torch.load_model(model, "model.safetensors")'),
)
_PRETRAINED = (
    "a Hugging Face checkpoint, which holds weights and no graph",
    _lines("model = transformers.AutoModel.from_pretrained(folder).eval()"),
)

_BY_HEAD = {
    # Before 1.6, torch.save wrote a bare pickle that opens with this number.
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": _SAVED,
    rb'.{4}\0{4}\{\s*"': _WEIGHTS,  # the length of a JSON header, and its start
}
# The first to fit wins: a program's archive and a script's hold pickles too.
_BY_MEMBER = {
    r"archive_format|serialized_exported_program\.json|.*\.pt2": _PROGRAM,
    r"constants\.pkl": _SCRIPT,
    r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)": _PRETRAINED,
    r"data\.pkl|.*\.(pt|pth|ckpt)": _SAVED,
    r".*\.safetensors": _WEIGHTS,
}


def refuse_checkpoint_file(head: bytes) -> None:
    for pattern, kind in _BY_HEAD.items():
        if re.match(pattern, head, re.DOTALL):
            _refuse(*kind)


def refuse_checkpoint_members(files: Iterable[str]) -> None:
    """For a folder or an archive in which no model was found."""
    names = set(files)
    for pattern, kind in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, name) for name in names):
            _refuse(*kind)


def _refuse(what: str, lines: str) -> NoReturn:
    raise InputError(
        "bad_model",
        f"This is {what}. Export it to ONNX in Python, and give that file: `{lines}`. "
        "Or pass that `model` to fewbits.quantize, which exports it for you.",
    )
