from msgspec.structs import replace
from playwright.sync_api import expect

import fewbits
from quant.api.report import FakeQuant
from service.dashboard import render_report
from testkit.builder import write_case


def test_a_report_of_2000_tensors_is_one_file_and_draws_few(page, audit, tmp_path):
    report = fewbits.quantize(*write_case(tmp_path)).report
    grid = {"num_bits": 4, "narrow_range": True, "axis": 0, "scales": [1, 2], "zero_points": [0]}
    node = FakeQuant(
        name="n", op="FakeQuant", tensor="t1500", kind="weight", status="moved", **grid
    )
    large = replace(
        report,
        tensors=[replace(report.tensors[1], name=f"t{index}") for index in range(2000)],
        layers=[replace(report.layers[1], name=f"t{index}") for index in range(2000)],
        fake_quants=[node] * 2000,
    )
    (tmp_path / "report.html").write_text(render_report(large, "large {model}"), "utf-8")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())

    expect(page.get_by_role("heading", name="large {model}")).to_be_visible()
    assert page.locator("main *").count() < 1000
    nodes = page.get_by_role("region", name="Fake-quant nodes")
    expect(nodes).to_contain_text("Moved")
    nodes.get_by_role("button", name="t1500").first.click()
    expect(page.get_by_role("heading", name="t1500")).to_be_in_viewport()
    page.get_by_label("Find a tensor").fill("T1999")
    expect(page.locator(".choices li")).to_have_count(1)
    audit()
    assert requests == [page.url]
