"""A .tflite file as C++ source for firmware: a .cc with its bytes, and a .h that describes it."""

from __future__ import annotations

import mmap
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator

from quant.backends.litert.reader import read
from quant.backends.micro import resolver_method
from quant.ir.graph import Model

_BYTES_PER_LINE = 16
_LINE = b" " + b" 0x00," * _BYTES_PER_LINE + b"\n"


def identifier(name: str) -> str:
    """A C name for any file name. It is only used with a suffix, so keywords do no harm."""
    stem = re.sub(r"\.(tflite|onnx|keras|h5|pb|zip|tar|tar\.gz|tgz|cc|cpp|h)$", "", name.lower())
    letters = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    joined = "_".join(re.findall("[a-z0-9]+", letters))[:48].rstrip("_")
    return joined if joined[:1].isalpha() else f"model_{joined}".rstrip("_")


def source(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The .cc file, a piece for each chunk of the model. It includes nothing."""
    name = identifier(name)
    yield (
        "// Written by fewbits. TFLite Micro needs the model aligned to 16 bytes.\n"
        f"alignas(16) extern const unsigned char {name}_data[] = {{\n"
    ).encode()
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        whole = len(data) - len(data) % _BYTES_PER_LINE
        rest = data[whole:]
        yield _lines(data[:whole])
    last = " " + "".join(f" 0x{byte:02x}," for byte in rest) + "\n" if rest else ""
    yield f"{last}}};\nextern const unsigned int {name}_size = sizeof({name}_data);\n".encode()


def _lines(data: bytes) -> bytes:
    """Fills in a column of digits at a time, which is far quicker than formatting each byte."""
    digits, text = data.hex().encode(), bytearray(_LINE * (len(data) // _BYTES_PER_LINE))
    for digit in range(2 * _BYTES_PER_LINE):
        column = len("  0x") + len(" 0x00,") * (digit // 2) + digit % 2
        text[column :: len(_LINE)] = digits[digit :: 2 * _BYTES_PER_LINE]
    return bytes(text)


def header(chunks: Iterable[bytes], name: str) -> bytes:
    """The .h file: the array, the scales of the ends, and the lines for Micro's op resolver."""
    name = identifier(name)
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        model = read(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    lines = [
        "// Written by fewbits.",
        "#pragma once",
        "",
        f"alignas(16) extern const unsigned char {name}_data[];",
        f"extern const unsigned int {name}_size;",
        "",
        *_ends(model, name),
        "",
        *_resolver(model, name),
    ]
    return "\n".join([*lines, ""]).encode()


def _ends(model: Model, name: str) -> Iterator[str]:
    yield "// real value = scale * (code - zero_point)"
    main = model.subgraphs[0]
    for role, tensors in (("input", main.inputs), ("output", main.outputs)):
        for index, tensor in enumerate(tensors):
            yield f"// {role} {index}: {_plain(tensor.name)}, {tensor.dtype}{list(tensor.shape)}"
            if grid := tensor.grid:
                yield f"constexpr float {name}_{role}{index}_scale = {grid.step:.9e}f;"
                yield f"constexpr int {name}_{role}{index}_zero_point = {grid.zero};"


def _resolver(model: Model, name: str) -> Iterator[str]:
    methods = {op.label: resolver_method(op.label) for op in model.ops()}
    calls = sorted(f"resolver.{method}() == 0" for method in methods.values() if method)
    missing = sorted(_plain(label) for label, method in methods.items() if not method)
    yield f"//   static tflite::MicroMutableOpResolver<{name}_op_count> resolver;"
    yield f"//   if (!{name}_add_ops(resolver)) return;"
    yield f"constexpr unsigned int {name}_op_count = {len(methods)};"
    if missing:
        yield f"// TFLite Micro has no kernel for {', '.join(missing)}. Add your own."
    yield "template <typename Resolver>"
    yield f"bool {name}_add_ops(Resolver& resolver) {{"
    yield "  return " + (" &&\n         ".join(calls) or "true") + ";"
    yield "}"


def _plain(text: str) -> str:
    """Text from the model, with nothing that could end or continue a comment."""
    return re.sub(r"[^\w:./;-]", "_", text, flags=re.ASCII)[:100]
