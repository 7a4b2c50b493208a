"""What the result page says of a report, drawn as one file."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from playwright.sync_api import expect

from quant.api.report import Report
from service.dashboard import render_report
from testkit.builder import Builder
from testkit.jobs import convert
from testkit.language_models import Transformer
from tests.dashboard.actions import PHONE, group, heading
from tests.quant.language.jobs import BLOCKS, job

RELEASED = json.loads((Path(__file__).parents[1] / "service/store_0_1_0.json").read_text())
SCOPE = "jit(wrapper)/jit(main)/" * 5


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """As JSON, of a model with weights in blocks, two outputs, and names that begin alike."""
    net = Builder()
    hidden = net.dense(net.input([1, 64]), 64, name=f"{SCOPE}hidden")
    outputs = [net.dense(hidden, 4, name=f"{SCOPE}{end}") for end in ("left", "right")]
    recipe = {"scheme": "dynamic", "weights": {"num_bits": 4, "block_size": 32}}
    result = convert(tmp_path_factory.mktemp("job"), net.model(*outputs), **recipe)
    return msgspec.to_builtins(result.report)


def tile(page, label):
    return page.locator(".tile").filter(has=page.get_by_text(label, exact=True))


def test_the_worst_shows_first_and_each_figure_is_the_files(page, report, tmp_path):
    outputs = [report["outputs"][0] | {"sqnr_db": 11.0}, report["outputs"][1] | {"sqnr_db": -2.8}]
    grid = {"type": "int8", "num_bits": 8, "axis": None, "scales": [0.5], "zero_points": [3]}
    node = {"name": "n", "op": "FakeQuant", "tensor": None, "kind": "activation", "status": "kept"}
    node |= grid | {
        "narrow_range": False,
        "zero_points": [131],
        "grid": grid | {"min": 0, "max": 1},
    }
    trial = {"label": "a trial", "bytes": 1, "sqnr_db": 25.1}
    changed = report | {
        "verdict": "goal_missed",
        "degraded": True,
        "sqnr_db": 4.1,
        "outputs": outputs,
        "fake_quants": [node],
        "trials": [trial, trial],
    }
    (tmp_path / "report.html").write_text(render_report(msgspec.convert(changed, Report), "a"))
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "report.html").as_uri())

    expect(page.locator(".banner.bad h2")).to_have_text(re.compile("^Degraded.*goal is missed"))
    expect(tile(page, "Worst SQNR")).to_contain_text(re.compile(r"-2\.8 dB.*right.*mean is 4\.1"))
    expect(tile(page, "Target")).to_contain_text(f"runs on {report['min_runtime']}")
    judgement = report["outputs"][0]["judgements"][0]
    expect(group(page, "Outputs")).to_contain_text(judgement["assumed"])
    expect(page.get_by_role("region", name="What was tried")).to_contain_text("so they can differ")
    expect(page.locator(".tensor")).to_contain_text("int4, 4 bits, in blocks of 32")
    assert "131" not in group(page, "Fake-quant nodes").inner_text()
    expect(
        group(page, "Fake-quant nodes").get_by_role("cell", name="3", exact=True)
    ).to_be_attached()
    ends_in_view = """(names) => names.map((name) =>
        name.firstChild.getBoundingClientRect().right <= name.getBoundingClientRect().right + 1)"""
    assert group(page, "Layers").locator(".layer-name").evaluate_all(ends_in_view) == [True] * 3
    expect(group(page, "Inputs and outputs")).to_contain_text(f"{SCOPE}right")


def test_a_language_model_shows_its_own_figures(page, tmp_path):
    report, _ = job(tmp_path, Transformer().cached(), **BLOCKS, effort="fast")
    (tmp_path / "report.html").write_text(render_report(report, "a"))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".banner")).to_contain_text("wrote itself")
    [decode] = [each for each in report.latency.signatures if each.signature == "decode"]
    [details] = [j.details for output in report.outputs for j in output.judgements if j.details]
    for label, value in (
        ("Decode, per token", decode.quantized_ms),
        ("Perplexity", details["perplexity"]),
    ):
        shown = tile(page, label).locator(".figure").inner_text()
        assert float(shown.split()[0]) == pytest.approx(value, rel=0.01)
    expect(group(page, "Outputs")).to_contain_text(re.compile("next-token agreement.*KL"))


def test_results_that_version_0_1_0_stored_show_whole(page, project):
    answers = RELEASED["answers"]
    reports = {path: answer for path, answer in answers.items() if path.endswith("/report")}
    assert reports
    for path, old in reports.items():
        [row] = [row for row in answers["/v1/jobs"]["items"] if row["id"] in path]
        page.route(f"**/v1/jobs/{row['id']}", lambda route, *_, row=row: route.fulfill(json=row))
        page.route(f"**{path}*", lambda route, *_, old=old: route.fulfill(json=old))
        page.goto(f"{project.address}/jobs/{row['id']}")
        expect(tile(page, "SQNR")).to_contain_text(f"{old['sqnr_db']:.1f} dB")
        is_degraded = any(finding["code"] == "degraded" for finding in old["findings"])
        expect(page.locator(".banner h2")).to_contain_text("Degraded" if is_degraded else "OK")
        expect(heading(page, old["tensors"][0]["name"])).to_be_visible()
        expect(page.locator(".choices li")).to_have_count(min(len(old["tensors"]), 10))
        expect(page.locator(".findings li")).to_have_count(min(len(old["findings"]), 6))
        expect(page.locator(".tensor")).to_contain_text(f"{old['tensors'][0]['grid']['type']}, ")
        expect(page.get_by_role("main")).not_to_contain_text(re.compile("undefined|NaN|null"))
