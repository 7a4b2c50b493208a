from quant.backends.litert.reader import read
from testkit.language_models import Transformer, token_rows
from tests.quant.language.jobs import divergence, job


def widths(content):
    return {t.name: t.grid.num_bits for t in read(content).tensors() if t.grid}


def test_a_size_goal_spends_bits_where_they_count(tmp_path):
    weights = Transformer(hidden=512, width=128)
    quiet = weights.blocks[0]
    quiet["down"] = quiet["down"].with_values(quiet["down"].values * 0.003)
    model, rows = weights.cached(), token_rows(48)
    even = job(tmp_path, model, rows, scheme="dynamic", weights={"num_bits": 4, "block_size": 32})[
        1
    ]
    report, mixed = job(tmp_path, model, rows, goal={"max_bytes": int(1.1 * len(even))})
    assert 0.97 * len(even) < len(mixed) <= 1.1 * len(even)
    assert set(widths(mixed).values()) == {2, 4, 8}
    assert widths(mixed)["down0"] == 2
    assert divergence(model, mixed) < divergence(model, even) / 2
    assert len(report.trials) == 1


def test_auto_keeps_activations_in_float(tmp_path):
    report, _ = job(tmp_path, Transformer().plain(), token_rows(24))
    assert (report.recipe.scheme, report.verdict) == ("dynamic", "ok")


def test_auto_puts_four_bits_in_blocks_and_keeps_to_them(tmp_path):
    report, content = job(tmp_path, Transformer().plain(), token_rows(24), weights={"num_bits": 4})
    assert (report.recipe.weights.block_size, set(widths(content).values())) == (32, {4})
