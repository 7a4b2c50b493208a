import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewbits.recipes import RecipeKeywords, recipe_fields
from quant.api.errors import InputError
from quant.api.recipe import Recipe, parse_recipe

FIELDS = {"scheme": "w8a8", "signature": "größe", "preprocess": {"scale": 0.5}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "recipe.json"
    path.write_text(json.dumps(FIELDS, indent=2, ensure_ascii=False), encoding, newline=newline)
    assert recipe_fields(path, {}) == FIELDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"weights": {"num_bits": 4, "num_bits": 8}}', "'num_bits' is given 2 times"),
        (b'{"preprocess": {"scale": NaN}}', "NaN is not a finite number"),
        (b'{"preprocess": {"scale": -Infinity}}', "-Infinity is not"),
        (b'{"preprocess": {"scale": 1e999}}', "1e999 is not"),
        (b'{"preprocess":\n {"scale": 0,5}}', "line 2, column 14"),
        (b'{"signature": "gr\xf6sse"}', "Save it as UTF-8"),
        (b'{"scheme": "\\ud800"}', "surrogate"),
        (b"", "line 1"),
        (b"[]", "one object"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * 2_000_000, "larger than the limit", id="large"),
        (b'{"shceme": "w8a8"}', "Did you mean 'scheme'"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "recipe.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        recipe_fields(tmp_path / "recipe.json", {})


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(Recipe.__struct_fields__), inner)
        ),
        max_leaves=5,
    ),
    st.sampled_from(Recipe.__struct_fields__),
)
def test_any_value_gives_a_recipe_or_an_input_error(value, field):
    try:
        fields = recipe_fields({field: value}, {})
    except InputError as error:
        assert error.code == "bad_recipe"
    else:
        assert isinstance(parse_recipe(fields), Recipe)


def test_changes_merge_into_sections_and_may_hold_numpy_values():
    changes = {"preprocess": {"mean": np.array([1, 2]), "std": np.float32(2)}, "scheme": None}
    fields = recipe_fields(FIELDS, changes)
    assert fields == FIELDS | {"preprocess": {"scale": 0.5, "mean": [1, 2], "std": 2}}
    assert parse_recipe(recipe_fields(parse_recipe(fields), {})) == parse_recipe(fields)


def test_a_whole_number_may_be_written_as_a_float():
    recipe = parse_recipe(
        recipe_fields({"weights": {"num_bits": 4.0}}, {"goal": {"max_bytes": 1e6}})
    )
    assert (recipe.weights.num_bits, recipe.goal.max_bytes) == (4, 1_000_000)


def test_the_keywords_are_the_fields_of_the_recipe():
    assert set(RecipeKeywords.__annotations__) == set(Recipe.__struct_fields__)


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(FIELDS).encode())))
    assert recipe_fields("-", {}) == FIELDS
