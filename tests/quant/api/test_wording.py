import pytest

from quant.api.errors import InputError
from quant.api.recipe import parse_recipe


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"goal": {"max_bytes": 2.5}}, "give a whole number."),
        ({"goal": {"max_bytes": 0}}, "give a whole number of at least 1."),
        ({"goal": {"min_agreement": 98}}, "give a number of at most 1."),
        ({"weights": {"block_size": 40}}, "give a whole number that's a multiple of 32."),
        ({"preprocess": {"mean": "1"}}, "give a number or a list."),
        ({"overrides": [{"op": "ADD"}]}, "it needs the field `scheme`."),
    ],
)
def test_a_wrong_value_is_explained_without_the_names_of_types(recipe, words):
    with pytest.raises(InputError) as caught:
        parse_recipe(recipe)
    assert caught.value.message.endswith(words)
