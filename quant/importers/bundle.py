"""Reads and writes .litertlm bundles: LiteRT-LM's models, tokenizer and settings in one file."""

from __future__ import annotations

import copy
import hashlib
import io
import struct
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
from google.protobuf.message import DecodeError
from litert_lm_builder import litertlm_core as core
from litert_lm_builder import litertlm_header_schema_py_generated as schema
from litert_lm_builder.litertlm_peek import read_litertlm_header
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from quant.api.errors import InputError
from quant.data.tokens import MAX_TOKENIZER_BYTES

MAX_HEADER_BYTES = 1 << 20
MAX_SECTIONS = 256

_KINDS = schema.AnySectionDataType
_MAIN_MODEL = b"tf_lite_prefill_decode"
_COPIED_BYTES = 8 << 20
_DAMAGE = (
    struct.error,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    zlib.error,
    DecodeError,
)

# The generated schema calls this function by a name that it does not define.
schema.VDataCreator = schema.VdataCreator


@dataclass(frozen=True)
class Bundle:
    """Sections are known by their place in the header."""

    path: Path
    header: Any

    @classmethod
    def open(cls, path: Path) -> Bundle:
        try:
            with path.open("rb") as file:
                file.seek(core.HEADER_END_LOCATION_BYTE_OFFSET)
                (end,) = struct.unpack("<Q", file.read(8))
            if not core.HEADER_BEGIN_BYTE_OFFSET < end <= MAX_HEADER_BYTES:
                raise ValueError(f"its header has {end:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
            table = read_litertlm_header(str(path), io.StringIO())
            if table.SectionMetadata().ObjectsLength() > MAX_SECTIONS:
                raise ValueError(f"it has over {MAX_SECTIONS} sections, the limit")
            bundle = cls(path, schema.LiteRTLMMetaDataT.InitFromObj(table))
            spans = sorted((section.beginOffset, section.endOffset) for section in bundle.sections)
            edges = [end, *(edge for span in spans for edge in span), path.stat().st_size]
            if edges != sorted(edges):
                raise ValueError("its sections overlap, or end after it does")
        except _DAMAGE as error:
            raise _damaged(error) from None
        if not bundle.models or bundle._of_kind(_KINDS.TFLiteWeights):
            cause = "keeps its weights apart from its model" if bundle.models else "has no model"
            raise InputError(
                "unsupported_model",
                f"The .litertlm bundle {cause}. Export it in float, with the weights inside.",
            )
        return bundle

    @property
    def sections(self) -> list[Any]:
        return list(self.header.sectionMetadata.objects)

    @property
    def models(self) -> list[int]:
        """The one that prefills and decodes comes first."""
        places = self._of_kind(_KINDS.TFLiteModel)
        return sorted(places, key=lambda place: self.model_type(place) != _MAIN_MODEL.decode())

    def model_type(self, place: int) -> str:
        items = {item.key: item.value for item in self.sections[place].items or ()}
        found = getattr(items.get(b"model_type"), "value", None)
        return found.decode(errors="replace") if isinstance(found, bytes) else f"section {place}"

    def size_with(self, sizes: Mapping[int, int]) -> int:
        """At most, once some sections have other sizes. Each starts on a block of its own."""
        own = {place: s.endOffset - s.beginOffset for place, s in enumerate(self.sections)}
        padding = core.BLOCK_SIZE * (len(own) + 1)
        return int(len(_packed(self.header)) + padding + sum((own | dict(sizes)).values()))

    def tokenizer(self) -> bytes | None:
        """Its tokenizer.json, which follows its own length and is compressed."""
        for place in self._of_kind(_KINDS.HF_Tokenizer_Zlib):
            try:
                packed = b"".join(self._pieces(place))[8:]
                return zlib.decompressobj().decompress(packed, MAX_TOKENIZER_BYTES)
            except _DAMAGE as error:
                raise _damaged(error) from None
        return None

    def start_token(self) -> list[int] | str:
        """What the runtime puts before a prompt, as ids or as text."""
        for place in self._of_kind(_KINDS.LlmMetadataProto):
            try:
                token = LlmMetadata.FromString(b"".join(self._pieces(place))).start_token
            except _DAMAGE as error:
                raise _damaged(error) from None
            return list(token.token_ids.ids) or str(token.token_str)
        return []

    @contextmanager
    def model_file(self, place: int | None = None) -> Iterator[Path]:
        """One of its models, by default the main one, as a file that interpreters can map."""
        with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
            file.writelines(self._pieces(self.models[0] if place is None else place))
            file.flush()
            yield Path(file.name)

    def write(self, path: Path, models: Mapping[int, Path]) -> None:
        """With other models. All else keeps its bytes, but for the id, which names the content."""
        header, digest = copy.deepcopy(self.header), hashlib.sha256()
        with path.open("wb") as file:
            file.seek(core.HEADER_BEGIN_BYTE_OFFSET + len(_packed(header)) + core.BLOCK_SIZE // 4)
            for place, section in enumerate(header.sectionMetadata.objects):
                section.beginOffset = file.seek(-file.tell() % core.BLOCK_SIZE, io.SEEK_CUR)
                for piece in _read(models[place]) if place in models else self._pieces(place):
                    digest.update(piece)
                    file.write(piece)
                section.endOffset = file.tell()
            for entry in getattr(header.systemMetadata, "entries", None) or ():
                if entry.key == b"uuid" and entry.valueType == schema.VData.StringValue:
                    entry.value.value = str(uuid.UUID(bytes=digest.digest()[:16], version=4))
            packed = _packed(header)
            file.seek(0)
            file.writelines(_read(self.path, 0, core.HEADER_END_LOCATION_BYTE_OFFSET))
            file.write(struct.pack("<Q", core.HEADER_BEGIN_BYTE_OFFSET + len(packed)) + packed)

    def _of_kind(self, kind: int) -> list[int]:
        return [place for place, section in enumerate(self.sections) if section.dataType == kind]

    def _pieces(self, place: int) -> Iterator[bytes]:
        return _read(self.path, self.sections[place].beginOffset, self.sections[place].endOffset)


def _read(path: Path, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    end = path.stat().st_size if end is None else end
    with path.open("rb") as file:
        file.seek(start)
        for at in range(start, end, _COPIED_BYTES):
            yield file.read(min(_COPIED_BYTES, end - at))


def _packed(header: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(header.Pack(builder))
    return bytes(builder.Output())


def _damaged(error: Exception) -> InputError:
    return InputError(
        "bad_model",
        f"The .litertlm bundle is truncated or damaged ({error}). Export or copy it again.",
    )
