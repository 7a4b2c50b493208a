"""What `auto` goes on to when it could not search."""

from dataclasses import replace

import numpy as np

from quant import pipeline
from quant.api.recipe import parse_recipe
from quant.api.requests import Quantize
from quant.backends.litert.reader import read_file
from quant.backends.litert.writer import serialize
from quant.reporting import Outcome
from testkit.builder import small_classifier
from testkit.jobs import convert, normal_data
from testkit.language_models import Transformer, token_rows
from tests.quant.search.test_search import cancelling_net


def test_a_file_that_is_given_up_gets_no_report(tmp_path, monkeypatch):
    efforts, report = [], Outcome.report

    def noting(outcome, *parts):
        efforts.append(outcome.chosen.candidate.recipe.effort)
        return report(outcome, *parts)

    monkeypatch.setattr(Outcome, "report", noting)
    model = cancelling_net()
    result = convert(tmp_path, model, normal_data(model, 40))
    assert efforts == ["balanced"]
    assert "went on to w8a8 at effort balanced" in result.findings["effort_raised"].message


def test_a_signature_with_no_data_does_not_hide_the_one_that_has_some(tmp_path):
    model, other = cancelling_net(), small_classifier()
    data = normal_data(model, 40)
    model.signatures.append(replace(other.signatures[0], key="other", subgraph=1))
    model.subgraphs += other.subgraphs
    report = convert(tmp_path, model, data).report
    assert (report.verdict, report.recipe.effort) == ("ok", "balanced")
    caveat = next(finding for finding in report.findings if finding.code == "little_shown")
    assert caveat.message.startswith("With no data for other,")


def test_a_callers_metric_is_given_only_files_with_the_sources_signatures(tmp_path):
    model, seen = Transformer().cached(), set()
    (tmp_path / "source.tflite").write_bytes(serialize(model))
    np.save(tmp_path / "rows.npy", token_rows(12))

    def metric(path):
        seen.add(tuple(entry.key for entry in read_file(path).entries()))
        return 1.0

    request = Quantize(
        model=str(tmp_path / "source.tflite"),
        output=str(tmp_path / "result.tflite"),
        data=str(tmp_path / "rows.npy"),
        recipe=parse_recipe({"goal": {"max_accuracy_drop": 0.1, "max_bytes": 1}}),
        threads=1,
    )
    pipeline.quantize(request, lambda *_: None, metric)
    assert seen == {tuple(entry.key for entry in model.entries())}
