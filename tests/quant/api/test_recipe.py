import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant.api.errors import InputError
from quant.api.recipe import Override, name_pattern, parse_recipe


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"shceme": "w8a8"}, "shceme", "Did you mean 'scheme'?"),
        ({"io": {"inpt": "int8"}}, "io.inpt", "Did you mean 'input'?"),
        ({"overrides": [{"op": "ADD", "scheme": "w8a9"}]}, "overrides[0].scheme", "'w8a8'"),
        ({"overrides": [{"scheme": "w8a8"}]}, "overrides[0]", "`match`, `op` or both"),
        ({"overrides": [{"match": "(", "scheme": "w8a8"}]}, "overrides[0].match", "RE2"),
        ({"weights": {"num_bits": 1}}, "weights.num_bits", "at least 2"),
        ({"weights": {"block_size": 32}}, "weights.block_size", "weight-only"),
        ({"preprocess": {"std": [1, 0]}}, "preprocess.std", "cannot be 0"),
        ({"goal": {}}, "goal", "max_bytes"),
    ],
)
def test_a_bad_recipe_names_the_field_and_the_way_out(fields, field, words):
    with pytest.raises(InputError) as raised:
        parse_recipe(fields)
    assert raised.value.field == field
    assert words in raised.value.message


_WORDS = st.sampled_from(["io", "input", "weights", "overrides", "scheme", "goal", "input_shapes"])
_KEYS = _WORDS | st.text(max_size=12)
_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | _KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_any_json_is_a_recipe_or_a_clear_error(fields):
    try:
        assert parse_recipe(fields).effort == "balanced"
    except InputError as error:
        assert error.message.startswith("Recipe")


@settings(derandomize=True, deadline=None)
@given(st.text("a.*[](){}|\\^$+?/; é\n", min_size=1), st.sampled_from([1, 700]))
def test_a_names_pattern_fits_that_name_only(text, repeats):
    override = Override(match=name_pattern(text * repeats), scheme="w8a8")
    assert override.fits((text * repeats, "ADD"))
    assert not override.fits((text * repeats + "z", "ADD"))
