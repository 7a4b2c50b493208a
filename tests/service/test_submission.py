from concurrent.futures import ThreadPoolExecutor

import pytest

from service.storage.tables import ChunkRow, JobRow
from testkit.caller import problem


@pytest.fixture
def body(local, case):
    return local.upload_case(*case)


def test_a_bad_body_is_refused_with_its_field(local, body):
    refusals = [
        ({"recipe": {"weights": {"num_bit": 4}}}, 422, "bad_recipe", "recipe.weights.num_bit"),
        ({"recipe": {"scheme": "w8a9"}}, 422, "bad_recipe", "recipe.scheme"),
        ({"recipe": []}, 422, "invalid_request", "recipe"),
        ({"model_id": 7}, 422, "invalid_request", "model_id"),
        ({"datset_id": "x"}, 422, "invalid_request", None),
        ({"dataset_id": body["model_id"]}, 404, "not_found", "dataset_id"),
        ({"eval_dataset_id": "\0"}, 404, "not_found", "eval_dataset_id"),
        ({"webhook_url": "http://localhost/"}, 422, "bad_webhook", "webhook_url"),
        ({"recipe": {"signature": "x" * (1 << 20)}}, 413, "too_large", None),
    ]
    for change, *expected in refusals:
        response = local.post("/v1/jobs", json=body | change)
        assert [*problem(response), response.json()["field"]] == expected
    for text in (b"", b"{", b'{"model_id": "\xff"}', b'{"recipe": {"a": ' + b"[" * 100_000):
        assert problem(local.post("/v1/jobs", content=text)) == (422, "invalid_request")
    assert local.get("/v1/jobs").json()["items"] == []


def test_an_idempotency_key_makes_one_job_even_in_a_race(local, body):
    headers = {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: local.submit(body, headers=headers), range(6)))) == 1
    response = local.post("/v1/jobs", json=body | {"recipe": {}}, headers=headers)
    assert problem(response) == (409, "idempotency_conflict")
    assert len(local.get("/v1/jobs").json()["items"]) == 1


def test_a_full_queue_refuses_until_there_is_room(stack, local, body):
    stack.settings.max_queued_jobs = 1
    job_id = local.submit(body)
    response = local.post("/v1/jobs", json=body)
    assert (problem(response), response.headers["retry-after"]) == ((429, "queue_full"), "2")
    local.post(f"/v1/jobs/{job_id}/cancel")
    local.submit(body)


def test_what_a_job_needs_cannot_be_deleted_until_it_ends(local, body):
    job = f"/v1/jobs/{local.submit(body)}"
    uploads = [f"/v1/models/{body['model_id']}", f"/v1/datasets/{body['dataset_id']}"]
    assert [problem(local.delete(path)) for path in uploads] == [(409, "in_use")] * 2
    assert problem(local.delete(job)) == (409, "job_active")
    assert problem(local.get(f"{job}/report")) == (409, "no_result")
    cancelled = local.post(f"{job}/cancel").json()
    assert cancelled["status"] == "cancelled"
    assert local.post(f"{job}/cancel").json() == cancelled
    assert [local.delete(path).status_code for path in (*uploads, job)] == [204] * 3


def test_lists_page_newest_first_and_filter(local, body, case):
    other = local.upload("model", case[0].read_bytes() + b"\0", "Other_100%.tflite")["id"]
    ids = [local.submit(body) for _ in range(4)] + [local.submit({"model_id": other})]
    local.post(f"/v1/jobs/{ids[1]}/cancel")

    def listed(**params):
        page = local.get("/v1/jobs", params=params).json()
        rest = listed(**params | {"cursor": page["next"]}) if page["next"] else []
        return [job["id"] for job in page["items"]] + rest

    assert listed(limit=2) == ids[::-1]
    assert listed(status="cancelled") == [ids[1]]
    assert listed(model_id=other) == listed(q="other") == listed(q="%") == [ids[4]]
    assert problem(local.get("/v1/jobs?limit=0")) == (422, "invalid_request")


def found(local, path="/v1/jobs", **params):
    return [item["id"] for item in local.get(path, params=params).json()["items"]]


def test_a_job_carries_the_names_that_its_user_gave(local, body, case):
    again = local.upload("model", case[0], "new.tflite")
    assert (again["id"], again["name"]) == (body["model_id"], case[0].name)
    first = local.submit(body)
    names = {"name": " Straße\n1 ", "model_name": "../U\u0308berwachung.tflite", "rerun_of": first}
    job = local.job(second := local.submit(body | names))
    assert (job["name"], job["model_name"]) == ("Straße 1", names["model_name"][3:])
    assert (job["dataset_name"], job["model_sha256"]) == (case[1].name, again["sha256"])
    for wanted in ({"q": "überw"}, {"q": "STRASSE"}, {"rerun_of": first}):
        assert found(local, **wanted) == [second]
    assert local.patch(f"/v1/jobs/{second}", json={"name": "Ωμέγα"}).json()["name"] == "Ωμέγα"
    assert [found(local, q=part) for part in ("strasse", "ΩΜΈ", "ÜBER")] == [[], [second], [second]]
    dataset = local.upload("dataset", b"1\n", "Été.csv")["id"]
    assert found(local, "/v1/datasets", q="éTÉ") == [dataset]


def test_a_degraded_file_is_found_whatever_its_verdict(stack, local, body, case):
    outcomes = [("ok", False), ("degraded", True), ("goal_missed", True), ("goal_missed", False)]
    other = local.submit({"model_id": local.upload("model", case[0].read_bytes() + b"\0")["id"]})
    ids = [local.submit(body) for _ in outcomes]
    with stack.write() as session:
        for job_id, outcome in zip(ids, outcomes, strict=True):
            row = session.get(JobRow, job_id)
            row.verdict, row.degraded = outcome
    assert found(local, verdict="ok") == [ids[0]]
    assert found(local, verdict="degraded") == [ids[2], ids[1]]
    assert found(local, verdict="goal_missed") == [ids[3], ids[2]]
    assert local.get("/v1/summary").json()["degraded"] == 2
    assert found(local, latest_per_model=True) == [ids[3], other]
    assert found(local, latest_per_model=True, verdict="degraded") == [ids[2]]


def test_a_bundle_is_downloaded_as_one(stack, local, body):
    path = f"/v1/jobs/{(job_id := local.submit(body))}"
    with stack.write() as session:
        row = session.get(JobRow, job_id)
        row.status, row.format, row.bytes = "succeeded", "litertlm", 8
        session.add(ChunkRow(job_id=job_id, artifact="model", position=0, data=b"LITERTLM"))
    assert "model_quantized.litertlm" in local.get(f"{path}/model").headers["content-disposition"]
    for part in ("model.cc", "model.h"):
        assert problem(local.get(f"{path}/{part}")) == (409, "no_result")
