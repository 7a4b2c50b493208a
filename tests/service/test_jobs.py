"""The main job through real processes, on both stacks."""

import csv
import hashlib
import io
import json
import shutil

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from prometheus_client.parser import text_string_to_metric_families

from quant.backends.litert.writer import serialize
from testkit.builder import Builder, write_case
from testkit.caller import problem
from testkit.onnx_models import Net
from testkit.servers import until


@pytest.fixture(scope="module")
def done(deployment, case):
    api = deployment.caller()
    job = api.finish(api.upload_case(*case))
    assert job["status"] == "succeeded", job["error"]
    return api, job, f"/v1/jobs/{job['id']}"


def predict(content, sample):
    return Interpreter(model_content=content).get_signature_runner()(x=sample)["logits"]


def test_the_download_runs_and_is_close_to_the_source(done, case):
    api, job, path = done
    response = api.get(f"{path}/model")
    assert hashlib.sha256(response.content).hexdigest() == job["sha256"]
    assert (len(response.content), job["verdict"]) == (job["bytes"], "ok")
    assert 'filename="model_quantized.tflite"' in response.headers["content-disposition"]
    sample = np.load(case[1])["x"][0]
    expected = predict(case[0].read_bytes(), sample)
    np.testing.assert_allclose(predict(response.content, sample), expected, atol=0.05)


def test_a_worker_describes_uploads(done):
    api, job, _ = done
    model = api.get(f"/v1/models/{job['model_id']}?wait=60").json()
    dataset = api.get(f"/v1/datasets/{job['dataset_id']}?wait=60").json()
    assert [port["shape"] for port in model["inputs"] + model["outputs"]] == [
        [1, 12, 12, 3],
        [1, 5],
    ]
    assert ([array["name"] for array in dataset["arrays"]], dataset["status"]) == (
        ["x"],
        "succeeded",
    )


def test_statistics_page_through_the_tensors_of_the_report(done):
    api, job, path = done
    report = api.get(f"{path}/report").json()
    assert report["sqnr_db"] == job["sqnr_db"] == job["worst_sqnr_db"]
    assert job["loss"] == report["loss"] is not None
    assert (job["checked_on"], job["degraded"]) == (report["checked_on"], False)
    assert api.get(f"{path}/report?tensors=false").json() == report | {"tensors": []}
    paged, cursor = [], 0
    while cursor is not None:
        page = api.get(f"{path}/statistics", params={"limit": 4, "cursor": cursor}).json()
        paged, cursor = paged + page["items"], page["next"]
    assert paged == report["tensors"]
    assert page["total"] == len(paged) > 4
    weights = api.get(f"{path}/statistics?kind=weight").json()["items"]
    assert weights == [tensor for tensor in paged if tensor["kind"] == "weight"]
    named = api.get(f"{path}/statistics?q=LOGIT").json()["items"]
    assert named == [tensor for tensor in paged if "logit" in tensor["name"]] != []
    assert api.get(f"{path}/statistics", params={"q": "%"}).json()["total"] == 0


def test_the_c_array_holds_the_model(done):
    api, _, path = done
    array = api.get(f"{path}/model.cc").text.partition("{")[2].partition("}")[0]
    assert (
        bytes.fromhex(array.replace("0x", "").replace(",", "")) == api.get(f"{path}/model").content
    )
    assert "model_data[]" in api.get(f"{path}/model.h").text


def test_summary_metrics_and_logs_tell_of_the_job(done, deployment):
    api, job, path = done
    summary = api.get("/v1/summary").json()
    assert (summary["jobs"]["succeeded"], summary["verdicts"]["ok"], summary["models"]) == (1, 1, 1)
    assert summary["bytes_saved"] == job["source_bytes"] - job["bytes"]
    assert summary["max_run_seconds"] > 0
    families = text_string_to_metric_families(api.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert samples["fewbits_jobs_ended_total", "succeeded"] >= 1
    assert samples["fewbits_stage_seconds_count", "calibrate"] >= 1
    assert samples["fewbits_jobs_queued",] == 0
    assert "Stage calibrate" in api.get(f"{path}/log").text
    wanted = {"event": "attempt.succeeded", "job_id": job["id"]}.items()
    until(lambda: any(wanted <= event.items() for event in deployment.worker.events()))
    assert api.get("/readyz").json() == api.get("/healthz").json() == {"status": "ok"}


def test_events_follow_a_job_to_its_end(api, case):
    job_id = api.submit(api.upload_case(*case))
    response = api.get(f"/v1/jobs/{job_id}/events")
    assert response.headers["content-type"].startswith("text/event-stream")
    events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")]
    assert events[-1] == api.job(job_id)
    assert [event["status"] for event in events].count("succeeded") == 1


def test_data_that_does_not_fit_fails_the_job_with_the_reason(api, case, tmp_path):
    np.savez(tmp_path / "wrong.npz", x=np.zeros((8, 7), np.float32))
    job = api.finish(api.upload_case(case[0], tmp_path / "wrong.npz"))
    assert (job["status"], job["attempts"], job["error"]["bad_input"]) == ("failed", 1, True)
    assert "12, 12, 3" in job["error"]["message"]
    assert "Traceback" not in api.get(f"/v1/jobs/{job['id']}/log").text
    assert problem(api.get(f"/v1/jobs/{job['id']}/model")) == (409, "no_result")


def test_a_result_outlives_its_uploads_and_a_deleted_job_is_gone(api, case):
    job = api.finish(api.upload_case(*case))
    path = f"/v1/jobs/{job['id']}"
    assert api.delete(f"/v1/models/{job['model_id']}").status_code == 204
    assert len(api.get(f"{path}/model").content) == job["bytes"]
    assert api.delete(path).status_code == 204
    assert problem(api.get(f"{path}/model")) == (404, "not_found")


def test_names_stay_text(api, tmp_path):
    net = Builder()
    hidden = net.dense(net.input([1, 8]), 8, name="=cmd|' /C calc'!A0")
    model = net.model(net.dense(hidden, 4, name="<script>alert(1)</script>\0\r\n@x"))
    _, data = write_case(tmp_path, model)
    name = "../=1+1 <img src=x> é.tflite"
    body = {"model_id": api.upload("model", serialize(model), name)["id"]}
    job = api.finish(body | {"dataset_id": api.upload("dataset", data)["id"]})
    assert (job["status"], job["model_name"]) == ("succeeded", name[3:])
    response = api.get(f"/v1/jobs/{job['id']}/statistics.csv")
    names = [row["name"] for row in csv.DictReader(io.StringIO(response.text))]
    assert {"'=cmd|' /C calc'!A0", "<script>alert(1)</script>   @x"} <= set(names)
    assert "<" not in response.headers["content-disposition"]
    page = api.get(f"/v1/jobs/{job['id']}/report.html").text
    assert "<script>alert" not in page
    assert "<img src=x>" not in page


def test_an_onnx_model_needs_its_external_data_in_the_same_upload(deployment, api, tmp_path):
    if "broker_url" in deployment.settings:
        pytest.skip("the format does not depend on the stack")
    net = Net()
    (tmp_path / "export").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 64}
    alone = net.save(tmp_path / "export", net.conv(net.input(1, 3, 4, 4), 3, 8), **options)
    np.savez(tmp_path / "data.npz", **net.samples(20))
    packed = shutil.make_archive(tmp_path / "upload", "gztar", tmp_path, "export")
    job = api.finish(api.upload_case(packed, tmp_path / "data.npz"))
    assert job["verdict"] == "ok", job["error"]
    assert api.get(f"/v1/models/{job['model_id']}?wait=60").json()["format"] == "onnx"
    job = api.finish(api.upload_case(alone, tmp_path / "data.npz"))
    assert "did not come with it" in job["error"]["message"]
