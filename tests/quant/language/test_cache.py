from dataclasses import replace

import numpy as np
import pytest

from quant.backends.litert.reader import read
from quant.backends.litert.runtime import Session
from quant.backends.litert.writer import serialize
from quant.ir.graph import Op
from quant.ir.options import Arithmetic
from quant.language.model import LanguageModel
from quant.ops.roles import has_role, weights_of
from testkit.builder import small_classifier
from testkit.language_models import HEAD, Transformer, token_rows
from tests.quant.language.jobs import BLOCKS, codes, divergence, job, logits

WEIGHTS = Transformer(hidden=256)


def with_fading_cache():
    """Its state changes in every slot at each step, as a recurrent one does."""
    model = WEIGHTS.cached()
    for subgraph in model.subgraphs[:2]:
        write = next(op for op in subgraph.ops if has_role(op, "updates slice"))
        old, faded = write.input(0), replace(write.input(0), name="faded")
        fade = Op("MUL", [old, old.constant("fade", 0.9)], [faded], Arithmetic())
        subgraph.ops.insert(0, fade)
        write.inputs[0] = faded
    return model


@pytest.mark.parametrize("mask_as_input", [True, False])
@pytest.mark.parametrize("slots", [40, HEAD], ids=["long", "as long as a head is wide"])
def test_all_steps_at_once_give_what_decoding_does(mask_as_input, slots):
    model, rows = WEIGHTS.cached(slots=slots, mask_as_input=mask_as_input), token_rows(1, 11)
    language = LanguageModel.of(model)
    language.settle(11, threads=1)
    (found,) = Session(serialize(language.view(model))).run([rows])
    assert np.allclose(found, logits(serialize(model), rows), atol=1e-3)
    assert language.shortens == (slots != HEAD)


def test_a_cached_model_is_fitted_as_its_plain_form_is_and_keeps_its_own_form(tmp_path):
    model = WEIGHTS.cached()
    report, content = job(tmp_path, model, token_rows(), **BLOCKS)
    nearest = job(tmp_path, model, token_rows(), **BLOCKS, effort="fast")[1]
    plain = job(tmp_path, WEIGHTS.plain(), token_rows(), **BLOCKS)[1]
    measured = divergence(model, content)
    assert measured < divergence(model, nearest) / 2.5
    assert measured < 1.4 * divergence(WEIGHTS.plain(), plain)

    (output,) = report.outputs
    figures = output.judgements[0].details
    assert (output.signature, output.name, output.kind) == ("decode", "logits", "tokens")
    assert figures["kl"] == pytest.approx(measured, rel=0.5)
    assert min(figures["perplexity"], report.latency.quantized_ms, report.latency.float_ms) > 0
    assert "method_skipped" not in codes(report)

    written = read(content)
    assert [e.input_names for e in written.entries()] == [e.input_names for e in model.entries()]
    names = [[op.options.name for op in m.ops() if op.callees] for m in (written, model)]
    assert names[0] == names[1]
    stored = {t.weight for t in written.tensors() if t.grid}
    assert len(stored) == len({weights.weight for op in model.ops() if (weights := weights_of(op))})
    assert job(tmp_path, model, token_rows(), threads=3, **BLOCKS)[1] == content


def test_a_fault_in_the_prefill_alone_shows_in_the_verdict(tmp_path):
    model, recipe = WEIGHTS.cached(), {"scheme": "dynamic", "effort": "fast"}
    ruined = [{"match": "prefill.*", "op": "FULLY_CONNECTED", "scheme": "dynamic", "num_bits": 2}]
    assert job(tmp_path, model, token_rows(12, 40), **recipe)[0].verdict == "ok"
    assert job(tmp_path, model, token_rows(12, 40), **recipe, overrides=ruined)[0].degraded


def test_integer_schemes_get_their_ranges_from_a_driven_cache(tmp_path):
    model = WEIGHTS.cached(mask_as_input=False)
    report, content = job(tmp_path, model, token_rows(24), scheme="w8a16", effort="fast")
    assert report.verdict == "ok"
    assert divergence(model, content) < 0.05


def test_state_that_is_no_cache_is_still_judged_and_the_report_says_why_it_is_not_fitted(tmp_path):
    model = with_fading_cache()
    report, content = job(tmp_path, model, token_rows(12), **BLOCKS)
    (skipped,) = [finding for finding in report.findings if finding.code == "method_skipped"]
    assert "kv_cache_k_0" in skipped.message
    kl = report.outputs[0].judgements[0].details["kl"]
    assert kl == pytest.approx(divergence(model, content), rel=0.7)


def test_a_signature_that_is_not_driven_is_kept(tmp_path):
    model, other = WEIGHTS.cached(), small_classifier()
    model.signatures.append(replace(other.signatures[0], subgraph=len(model.subgraphs)))
    model.subgraphs += other.subgraphs
    report, content = job(tmp_path, model, token_rows(12))
    assert report.verdict == "ok"
    assert any("'serving_default'" in finding.message for finding in report.findings)
    assert [e.key for e in read(content).entries()] == ["prefill_8", "decode", "serving_default"]
