import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from playwright.sync_api import expect

import fewbits
from testkit.builder import Builder, write_case
from testkit.caller import Caller
from testkit.servers import Service, environment
from tests.dashboard.actions import (
    CHART_POINTS,
    PHONE,
    button,
    download,
    drop,
    forgive,
    group,
    link,
    shown_job,
)


def test_from_an_empty_service_to_a_download_that_runs(page, audit, tmp_path):
    model, data = write_case(tmp_path)
    # The worker comes later, so that the job is sure to be seen before it ends.
    with Service(tmp_path, workers=0) as service:
        page.goto(service.url)
        expect(page.get_by_role("heading", name="Make your first integer model")).to_be_visible()
        audit()
        link(page, "Start a job").click()
        drop(page, "Model", {"tiny.tflite": model.read_bytes()})
        page.get_by_label("Calibration data file").set_input_files(data)
        page.get_by_label("Scheme").select_option(label="w4a8: 4-bit weights")
        page.get_by_label("Weight bits").select_option(label="2 bits")
        page.get_by_label("Activation bits").select_option(label="2 bits")
        button(page, "Quantize").click()
        expect(page.get_by_role("heading", name="Waiting for a worker")).to_be_visible()
        expect(page.get_by_role("progressbar")).to_be_visible()
        audit()
        job_address = page.url
        page.goto("about:blank")

    service.workers = 1
    with service:
        page.goto(job_address)
        expect(page.get_by_role("heading", name="Degraded")).to_be_visible()
        layers = page.get_by_role("region", name="Error by layer")
        assert layers.locator("fewbits-chart").evaluate(CHART_POINTS) >= 5
        tensors = page.get_by_role("region", name="Tensors")
        tensors.get_by_label("Kind of tensor").select_option("weight")
        tensors.locator(".choices button").first.click()
        expect(tensors.get_by_role("img", name="Histogram")).to_be_visible()
        expect(tensors.get_by_role("img", name="The scales of 8 channels")).to_be_visible()
        audit()
        page.reload()  # The address names the tensor.
        expect(tensors.get_by_role("img", name="The scales of 8 channels")).to_be_visible()

        button(page, "Apply and run again").first.click()
        page.wait_for_url(lambda url: not url.startswith(job_address))
        interpreter = Interpreter(str(download(page, "Download .tflite")))
        [logits] = interpreter.get_signature_runner()(x=np.load(data)["x"][0]).values()
        assert logits.shape == (1, 5) and logits.any()
        before, after = group(page, "Before and after").locator("tbody tr").all()
        expect(before).to_contain_text(re.compile("Before.*Degraded"))
        expect(after.locator(".chips")).to_be_visible()

        link(page.get_by_role("main"), "Compare").click()
        expect(page.get_by_role("columnheader", name="What differs")).to_be_visible()
        assert page.locator("fewbits-chart").evaluate(CHART_POINTS) == 2
        audit()

        page.set_viewport_size(PHONE)
        button(page, "Switch between light and dark").click()
        link(page, "#1").click()
        expect(layers).to_be_visible()
        audit()
        link(page, "Run again with changes").click()
        expect(group(page, "Model")).to_contain_text("float32 1×12×12×3")  # noqa: RUF001
        expect(page.get_by_label("Weight bits").locator(":checked")).to_have_text("2 bits")
        audit()
        for name in ("Uploads", "Jobs"):
            link(page, name).click()
            expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
            audit()
        page.goto("about:blank")


def test_markup_and_formulas_stay_text(page, service, tmp_path):
    markup = "<img src=x onerror=alert(1)></script><!--"
    file_name = "=1+1 <img src=x onerror=alert(1)> '$(touch made)'.tflite"
    net = Builder()
    hidden = net.dense(net.input([1, 8], name=markup), 8, name="=HYPERLINK(1)")
    model, data = write_case(tmp_path, net.model(net.dense(hidden, 4, name=f"@{markup}")))
    model.rename(tmp_path / file_name)

    def expect_text(text):
        expect(page.get_by_role("main")).to_contain_text(text)
        expect(page.locator("main img")).to_have_count(0)

    page.goto(f"{service.url}/#/new")
    page.get_by_label("Model file").set_input_files(tmp_path / file_name)
    page.get_by_label("Calibration data file").set_input_files(data)
    page.get_by_label("Per-axis scales").uncheck()
    page.get_by_label("Name", exact=True).fill("-$(touch made)")
    expect_text(markup)
    expect(group(page, "Calibration data")).to_contain_text("64 samples")
    path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
    for label in ("fewbits command", "curl command"):
        line = group(page, label).inner_text()
        subprocess.run(["sh", "-ec", line], cwd=tmp_path, env=environment(PATH=path), check=True)
    assert (tmp_path / "quantized.tflite").exists() and not (tmp_path / "made").exists()
    with fewbits.Client(service.url) as client:
        recipes = [(job.name, job.recipe) for job in client.jobs(name="touch")]
    assert recipes == [("-$(touch made)", {"weights": {"per_axis": False}})] * 2

    for name in ("Uploads", "Compare", "Jobs"):
        link(page, name).click()
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        expect_text(file_name)
    link(page, "-$(touch made)").last.click()
    with fewbits.Client(service.url) as client:
        job = client.wait(shown_job(page))
    expect_text(f"@{markup}")
    page.get_by_text("More", exact=True).click()
    table = download(page, "Tensor statistics as CSV").read_text("utf-8-sig")
    names = [row[0] for row in csv.reader(io.StringIO(table))]
    assert any("=HYPERLINK(1)" in name for name in names)
    assert not any(name.startswith(("=", "@")) for name in names)

    page.get_by_text("More", exact=True).click()
    saved = download(page, "Report as one HTML page").rename(tmp_path / "report.html")
    page.goto(saved.as_uri())
    expect_text("-$(touch made)")
    expect_text(f"@{markup}")
    expect_text(f"{job.id} · the file's SHA-256: {job.sha256}")


def test_errors_stand_beside_their_fields(page, service, tmp_path):
    model, _ = write_case(tmp_path)
    np.save(tmp_path / "raw.npy", np.random.default_rng(0).integers(0, 256, (40, 12, 12, 3), "u1"))
    page.goto(f"{service.url}/#/new")
    button(page, "Quantize").click()
    expect(group(page, "Model")).to_contain_text("Drop in a model")
    page.get_by_label("Model file").set_input_files(tmp_path / "raw.npy")
    expect(group(page, "Model")).to_contain_text("NumPy array")
    forgive(page, 422)

    page.get_by_label("Model file").set_input_files(model)
    page.get_by_label("Calibration data file").set_input_files(tmp_path / "raw.npy")
    agreement = page.get_by_label("Minimum agreement")
    for text, message in (("0,9", "not a number"), ("98", "Give a number of at most 1")):
        agreement.fill(text)
        agreement.press("Enter")
        expect(agreement).to_have_accessible_description(re.compile(message))
        expect(agreement).to_be_focused()
    forgive(page, 422)

    agreement.clear()
    button(page, "Quantize").click()
    link(page, "Change and run again").click()
    expect(page.get_by_label("Preprocessing")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Preprocessing").select_option("signed")
    button(page, "Quantize").click()
    expect(link(page, "Download .tflite")).to_be_visible()

    page.goto(f"{service.url}/#/jobs/absent")
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    forgive(page, 404)


def test_a_failure_names_the_data_at_fault(page, service, tmp_path):
    np.save(tmp_path / "odd.npy", np.zeros((4, 7), "f4"))
    with Caller(service.url) as api:
        body = api.upload_case(*write_case(tmp_path))
        job = api.finish(
            body | {"eval_dataset_id": api.upload("dataset", tmp_path / "odd.npy")["id"]}
        )
    page.goto(f"{service.url}/#/jobs/{job['id']}")
    expect(page.get_by_text("The job failed on its evaluation data, odd.npy")).to_be_visible()
    link(page, "Change and run again").click()
    expect(group(page, "Evaluation data")).to_contain_text(job["error"]["message"])


def test_pictures_leave_the_project_only_on_request(page, service, tmp_path):
    net = Builder()
    mask = net.op("LOGISTIC", [net.conv(net.input([1, 16, 16, 3]), 1)])
    with Caller(service.url) as api:
        job = api.finish(api.upload_case(*write_case(tmp_path, net.model(mask), samples=12)))
        plain = [api.get(f"/v1/jobs/{job['id']}/{name}").text for name in ("report", "report.html")]
    page.goto(f"{service.url}/#/jobs/{job['id']}")
    picture = page.locator(".pictures img").first
    assert picture.evaluate("(image) => image.decode().then(() => image.naturalWidth)") > 0
    encoded = picture.get_attribute("src").partition(",")[2]
    assert not any(encoded in text for text in plain)
    page.get_by_text("More", exact=True).click()
    saved = download(page, "The same, with pictures of your data").rename(tmp_path / "report.html")
    page.goto(saved.as_uri())
    assert picture.evaluate("(image) => image.decode().then(() => image.src)").endswith(encoded)
