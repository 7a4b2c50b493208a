import json
import shutil

import numpy as np
import pytest

from quant.api.errors import InputError
from quant.data.dataset import describe, open_dataset
from quant.data.tokens import has_tokens, token_rows
from testkit.text import WORDS, prose, tokenizer_json

TEXT = prose(400)


def rows_of(path, length=None, longest=512, tokenizer=None):
    dataset = open_dataset(path, takes_text=True)
    assert has_tokens(dataset)
    return token_rows(dataset, length, longest, len(WORDS), tokenizer)


def text_folder(folder, content, name="text.txt", **options):
    folder.mkdir()
    (folder / name).write_bytes(content)
    (folder / "tokenizer.json").write_bytes(tokenizer_json(**options))
    return folder


@pytest.mark.parametrize("shape", [(12, 10), (12, 1, 10)])
def test_rows_keep_their_length_unless_the_model_has_another(tmp_path, shape):
    ids = np.arange(120).reshape(shape)
    np.save(path := tmp_path / "ids.npy", ids)
    assert np.array_equal(rows_of(path), ids.reshape(12, 10))
    assert np.array_equal(rows_of(path, 16), np.arange(112).reshape(7, 16))
    assert rows_of(path, longest=4).shape == (30, 4)


def test_padding_is_dropped_where_a_mask_marks_it(tmp_path):
    ids = np.array([[1, 2, 3, 0], [4, 0, 0, 0], [5, 6, 0, 0]])
    np.savez(path := tmp_path / "ids.npz", input_ids=ids, attention_mask=np.sign(ids))
    assert rows_of(path, 3).tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_gives_the_same_rows_however_it_was_saved(tmp_path, encoding, newline):
    rows = rows_of(text_folder(tmp_path / "data", TEXT.replace("\n", newline).encode(encoding)), 20)
    assert [WORDS[token] for token in rows.ravel()] == TEXT.split()


def test_json_lines_archives_and_a_lone_file_are_text_too(tmp_path):
    lines = "".join(json.dumps({"text": line, "id": 1}) + "\n" for line in TEXT.splitlines())
    folder = text_folder(tmp_path / "data", lines.encode(), "text.jsonl")
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", "zip", folder)
    (lone := tmp_path / "upload").write_text(prose(1000))
    assert [WORDS[token] for token in rows_of(archive, 20).ravel()] == TEXT.split()
    assert rows_of(lone, 20, tokenizer=tokenizer_json()).shape == (50, 20)
    assert describe(archive).format == describe(lone).format == "text"


def test_each_row_opens_with_the_token_that_the_tokenizer_puts_first(tmp_path):
    rows = rows_of(text_folder(tmp_path / "data", TEXT.encode(), opens=True), 21)
    assert set(rows[:, 0]) == {WORDS.index("<s>")}
    assert [WORDS[token] for token in rows[:, 1:].ravel()] == TEXT.split()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", b"{}", "tokenizer.json cannot be read"),
        ("tokenizer.json", None, "needs a tokenizer"),
        ("text.txt", "café ".encode("cp1252") * 99, "not UTF-8"),
        ("text.txt", b"ba be", "has 2 tokens"),
        ("more.jsonl", b'{"prompt": "ba"}', 'with a "text"'),
        ("ids.npy", np.full((4, 20), 999), "token id 999"),
    ],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, name, content, words):
    path = text_folder(tmp_path / "data", TEXT.encode()) / name
    if content is None:
        path.unlink()
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
    with pytest.raises(InputError, match=words):
        rows_of(path.parent, 20)
