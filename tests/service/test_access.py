import pytest
from sqlalchemy import text

from quant.api.errors import InputError
from service import keys
from service.api.server import listen
from testkit.caller import Caller, problem
from tests.stacks import LocalCaller, new_key

OPEN = {"/healthz", "/readyz", "/v1/session"}


def test_every_route_needs_a_key_and_hides_other_projects(deployment, api, case):
    job = api.finish(api.upload_case(*case))
    ids = {"models": job["model_id"], "datasets": job["dataset_id"], "jobs": job["id"]}
    stranger, tried = deployment.caller(), 0
    with Caller(deployment.service.url) as nobody, Caller(deployment.service.url, "x") as guesser:
        for template, methods in nobody.get("/openapi.json").json()["paths"].items():
            for method in methods if template not in OPEN else ():
                path = template.format(id="{" in template and ids[template.split("/")[2]])
                for caller in (nobody, guesser):
                    assert problem(caller.request(method, path)) == (401, "bad_key"), path
                response = stranger.request(method, path, json={"name": "x"})
                if path != template:
                    assert problem(response) == (404, "not_found"), path
                assert not any(secret in response.text for secret in ids.values()), path
                tried += 1
    assert tried >= 25
    assert problem(stranger.post("/v1/jobs", json={"model_id": ids["models"]})) == (
        404,
        "not_found",
    )
    assert stranger.get("/v1/summary").json()["upload_bytes"] == 0
    assert stranger.upload("model", case[0])["id"] != ids["models"]
    assert stranger.get("/v1/webhook-secret").json() != api.get("/v1/webhook-secret").json()
    assert api.job(job["id"]) == job


def test_with_no_keys_only_loopback_is_answered(stack, local):
    assert local.get("/v1/jobs", headers={"host": "127.0.0.1:8000"}).status_code == 200
    for host in ("rebound.example", "localhost.example", "localhost@rebound.example"):
        assert problem(local.get("/v1/jobs", headers={"host": host})) == (403, "bad_host")
    afar = LocalCaller(stack, address="192.0.2.1")
    assert problem(afar.get("/")) == (403, "bad_host")
    with pytest.raises(InputError, match="fewbits keys create"):
        listen(stack, "0.0.0.0", 0)
    authorization = f"Bearer {new_key(stack.database)}"
    headers = {"host": "fewbits.example", "authorization": authorization}
    assert afar.get("/v1/jobs", headers=headers).status_code == 200


def test_other_origins_are_refused_until_named(stack, local):
    page = {"origin": "https://page.example"}
    preflight = page | {"access-control-request-method": "POST"}
    assert local.get("/v1/jobs", headers={"origin": "http://localhost"}).status_code == 200
    for origin in (page["origin"], "null", "http://localhost:3000"):
        assert problem(local.post("/v1/jobs", headers={"origin": origin})) == (403, "bad_origin")
    assert "access-control-allow-origin" not in local.options("/v1/jobs", headers=preflight).headers
    stack.settings.allowed_origins = [page["origin"]]
    named = LocalCaller(stack)
    for response in (
        named.options("/v1/jobs", headers=preflight),
        named.get("/v1/jobs", headers=page),
    ):
        assert response.raise_for_status().headers["access-control-allow-origin"] == page["origin"]


def test_a_cookie_signs_in_until_its_key_is_revoked(stack, local):
    assert local.get("/v1/session").json()["keys_required"] is False
    key = new_key(stack.database, "team")
    signed_out = {"keys_required": True, "signed_in": False, "project": None}
    assert local.get("/v1/session").json() == signed_out
    assert problem(local.post("/v1/session", json={"key": "wrong"})) == (401, "bad_key")
    cookie = local.post("/v1/session", json={"key": key}).headers["set-cookie"]
    assert {"HttpOnly", "SameSite=strict"} <= set(cookie.split("; "))
    assert local.get("/v1/session").json()["project"] == "team"
    assert local.delete("/v1/session").json() == signed_out
    assert problem(local.get("/v1/jobs")) == (401, "bad_key")

    local.post("/v1/session", json={"key": key})
    assert local.get("/v1/jobs").status_code == 200
    with stack.database.write() as session:
        assert key not in str(session.execute(text("SELECT * FROM keys")).all())
        keys.revoke_key(session, keys.list_keys(session)[0].id)
    assert problem(local.get("/v1/jobs")) == (401, "bad_key")


def test_the_rate_limit_is_per_key(stack):
    stack.settings.rate_limit = "2/hour"
    caller = LocalCaller(stack)
    busy, calm = ({"authorization": f"Bearer {new_key(stack.database)}"} for _ in range(2))
    responses = [caller.get("/v1/jobs", headers=busy) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert 0 < int(responses[2].headers["retry-after"]) <= 3601
    assert caller.get("/v1/jobs", headers=calm).status_code == 200
