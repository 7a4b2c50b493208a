"""Rows of token ids for a language model, from arrays of ids or from text."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from quant.api.errors import InputError
from quant.data.arrays import StoredArray
from quant.data.dataset import Dataset
from quant.data.formats import text_encoding
from quant.ir.grid import Array

MAX_TOKENS = 1 << 20  # more are not read: the largest effort fits on a thirtieth of these
MAX_TOKENIZER_BYTES = 256 << 20
TEXT_ROW_LENGTH = 128

_CHARACTERS_PER_TOKEN = 4
_NOT_IDS = re.compile(r"mask|label|position|input_pos|type_ids|^y$", re.IGNORECASE)


class _Line(msgspec.Struct):
    text: str


def id_arrays(dataset: Dataset) -> list[StoredArray]:
    """The arrays of token ids, or none if the data is made for each of the model's inputs."""
    arrays = [part for part in dataset.parts if isinstance(part, StoredArray)]
    ids = [array for array in arrays if not _NOT_IDS.search(array.name.rpartition("/")[2])]
    return ids if all(array.dtype.kind in "iu" and array.shape for array in ids) else []


def has_tokens(dataset: Dataset) -> bool:
    return bool(id_arrays(dataset) or (dataset.texts and not dataset.parts))


def token_rows(
    dataset: Dataset, length: int | None, longest: int, vocabulary: int, tokenizer: bytes | None
) -> Array:
    """[rows, length]. With no `length`, rows keep their own if they can."""
    start: list[int] = []
    if not id_arrays(dataset):
        encoder = open_tokenizer(_tokenizer_of(dataset, tokenizer))
        runs, start = _encoded(dataset.texts, encoder), _leading_ids(encoder)
        length = length or min(TEXT_ROW_LENGTH, longest)
    else:
        runs = _stored_runs(dataset)
        lengths = {len(run) for run in runs}
        own = lengths.pop() if len(lengths) == 1 < len(runs) else TEXT_ROW_LENGTH
        length = length or min(max(own, 2), longest)
    ids, width = np.concatenate([np.zeros(0, np.int64), *runs]), max(length - len(start), 1)
    if len(ids) < width:
        raise InputError(
            "bad_data",
            f"The data has {len(ids)} tokens, and a row of this model takes {length}. "
            "Give more: about 10,000 tokens serve well.",
        )
    if len(wrong := ids[(ids < 0) | (ids >= vocabulary)]):
        raise InputError(
            "bad_data",
            f"The data has the token id {wrong[0]}, and the model's run from 0 to "
            f"{vocabulary - 1}. Use the tokenizer that belongs to this model.",
        )
    rows = ids[: len(ids) // width * width].reshape(-1, width)
    return np.hstack([np.tile(start, (len(rows), 1)), rows]).astype(np.int32)[:, -length:]


def open_tokenizer(content: bytes) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            "bad_data",
            f"The tokenizer.json cannot be read ({str(error)[:200]}). "
            "Give the one that was published with the model.",
        ) from None


def _tokenizer_of(dataset: Dataset, of_model: bytes | None) -> bytes:
    if dataset.tokenizer and dataset.tokenizer.stat().st_size > MAX_TOKENIZER_BYTES:
        raise InputError(
            "too_large", f"The tokenizer.json has over {MAX_TOKENIZER_BYTES:,} bytes, the limit."
        )
    content = dataset.tokenizer.read_bytes() if dataset.tokenizer else of_model
    if content is None:
        raise InputError(
            "bad_data",
            "Text needs a tokenizer. Put the model's tokenizer.json and the text in one folder "
            "or archive, or give rows of token ids as a .npy file.",
        )
    return content


def _leading_ids(encoder: Any) -> list[int]:
    """What the tokenizer puts before every text. Gemma and Llama lose their way without it."""
    bare, whole = (encoder.encode("a", add_special_tokens=add).ids for add in (False, True))
    return list(whole[: whole.index(bare[0])]) if bare and bare[0] in whole else []


def _encoded(paths: list[Path], encoder: Any) -> list[Array]:
    """Each file gets an equal part of the limit, so that all of them are heard."""
    most = max(MAX_TOKENS * _CHARACTERS_PER_TOKEN // len(paths), 1024)
    texts = (_text(path, most) for path in paths[: MAX_TOKENS * _CHARACTERS_PER_TOKEN // most])
    return [np.array(encoder.encode(t, add_special_tokens=False).ids, np.int64) for t in texts]


def _text(path: Path, most: int) -> str:
    try:
        with path.open(encoding=text_encoding(path)) as file:
            text = file.read(most).strip()
            if path.suffix.lower() == ".txt" or not text.startswith('{"'):
                return text + "\n"
            file.seek(0)
            lines = [line for line in file.readlines(most) if line.strip()]
        return "".join(msgspec.json.decode(line, type=_Line).text + "\n" for line in lines)
    except UnicodeError:
        raise InputError("bad_data", "The text is not UTF-8. Save it as UTF-8.") from None
    except msgspec.DecodeError as error:
        raise InputError(
            "bad_data", f'Each line of JSON must be an object with a "text" ({error}).'
        ) from None


def _stored_runs(dataset: Dataset) -> list[Array]:
    """Each stored row, less its padding where a mask of the same shape marks that."""
    arrays = id_arrays(dataset)
    masks = [
        part
        for part in dataset.parts
        if isinstance(part, StoredArray) and "mask" in part.name.lower() and len(arrays) == 1
        if part.shape == arrays[0].shape
    ]
    runs: list[Array] = []
    left = MAX_TOKENS
    for array in arrays:
        width = min(array.shape[-1], MAX_TOKENS)
        count = int(np.prod(array.shape[:-1])) if width and left > 0 else 0
        picks = np.linspace(0, count - 1, min(count, -(-left // max(width, 1))), dtype=int)
        for stored in (array, *masks):
            stored.prepare(dataset.scratch)
        for row in picks:
            ids, *kept = (_row(stored, row, width) for stored in (array, *masks))
            runs.append((ids[kept[0] != 0] if kept else ids).astype(np.int64))
        left -= len(picks) * width
    return runs


def _row(array: StoredArray, row: int, width: int) -> Array:
    values = np.empty(width, array.dtype)
    array.read_into(values, int(row) * array.shape[-1])
    return values
