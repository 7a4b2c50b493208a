import shutil
from types import SimpleNamespace

import litert_lm_builder as makers
import pytest

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Size
from quant.api.requests import Compare, InspectModel, Quantize
from quant.backends.litert.writer import serialize
from quant.inspection import compare, inspect_model
from quant.language.bundles import quantize_bundle
from testkit.builder import small_classifier
from testkit.language_models import Transformer
from testkit.text import prose, tokenizer_json
from tests.quant.language.jobs import BLOCKS, codes, divergence, job

MODEL = Transformer().cached()


@pytest.fixture
def bundle(tmp_path):
    files = {
        "settings.pbtext": b'start_token { token_str: "<s>" }',
        "tokenizer.json": tokenizer_json(),
        "main.tflite": serialize(MODEL),
        "encoder.tflite": serialize(small_classifier()),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    builder, kinds = makers.LitertLmFileBuilder(), makers.TfLiteModelType
    builder.add_llm_metadata(str(tmp_path / "settings.pbtext"))
    builder.add_tflite_model(str(tmp_path / "encoder.tflite"), kinds.AUX)
    builder.add_tflite_model(str(tmp_path / "main.tflite"), kinds.PREFILL_DECODE)
    builder.add_hf_tokenizer(str(tmp_path / "tokenizer.json"))
    with (path := tmp_path / "model.litertlm").open("wb") as file:
        builder.build(file)
    return path


def unpacked(path):
    makers.unpack(str(path), str(folder := path.with_suffix(".parts")))
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_bundle_takes_plain_text_and_comes_back_as_one_that_its_makers_read(tmp_path, bundle):
    (text := tmp_path / "text.txt").write_text(prose(2400))
    report, content = job(tmp_path, bundle, text)
    before, after = unpacked(bundle), unpacked(tmp_path / "result")
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {name for name in before if name.endswith((".tflite", ".toml"))}
    (main,) = [after[name] for name in after if "prefill_decode" in name]
    assert divergence(MODEL, main) < 0.02
    assert (report.verdict, report.checked_on.source) == ("ok", "held_out")
    assert (report.size.source_bytes, report.size.bytes) == (bundle.stat().st_size, len(content))
    assert "bundled_model" in codes(report)
    assert job(tmp_path, bundle, text)[1] == content
    summary = inspect_model(InspectModel(model=str(tmp_path / "result")))
    assert (summary.format, summary.signatures) == ("litertlm", ["prefill_8", "decode"])


def test_a_size_goal_counts_the_whole_bundle(tmp_path, bundle):
    limit = len(job(tmp_path, bundle, effort="fast")[1]) + 25_000
    report, content = job(tmp_path, bundle, goal={"max_bytes": limit})
    assert report.verdict != "goal_missed"
    assert len(content) <= limit
    assert report.recipe.overrides


@pytest.mark.parametrize("kept", [20, 100, 40_000])
def test_a_bundle_that_is_cut_short_is_refused(tmp_path, bundle, kept):
    bundle.write_bytes(bundle.read_bytes()[:kept])
    with pytest.raises(InputError, match="truncated or damaged"):
        job(tmp_path, bundle)


def test_compare_drives_the_cache_of_a_bundle_from_any_tool(tmp_path, bundle):
    (text := tmp_path / "text.txt").write_text(prose(200))
    job(tmp_path, bundle, text, effort="fast", **BLOCKS)
    request = Compare(model=str(bundle), quantized=str(tmp_path / "result"), data=str(text))
    compared = compare(request, lambda *_: None)
    assert (compared.checked_on.source, compared.outputs[0].kind) == ("eval_data", "tokens")
    assert compared.outputs[0].judgements[0].details["kl"] > 0.01
    assert [timed.signature for timed in compared.latency.signatures] == ["decode", "prefill_8"]


def test_the_runtime_and_the_verdict_are_those_of_every_model_in_a_bundle(tmp_path, bundle):
    runtimes = []

    def pretend(request, main):
        shutil.copyfile(request.model, request.output)
        runtimes.append(request.recipe.runtime)
        verdict, needed = ("ok", "2.14") if main else ("goal_missed", "2.16")
        size = Size(source_bytes=1, bytes=1)
        return SimpleNamespace(
            verdict=verdict, degraded=False, min_runtime=needed, sqnr_db=9, size=size, findings=[]
        )

    request = Quantize(
        model=str(bundle), output=str(tmp_path / "result"), recipe=Recipe(runtime="2.16")
    )
    report = quantize_bundle(request, pretend)
    assert runtimes == ["2.16", "2.16"]
    assert (report.verdict, report.min_runtime) == ("goal_missed", "2.16")
