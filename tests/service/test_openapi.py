import re
import subprocess
import sys

import jsonschema_rs

from service.problems import PROBLEMS
from testkit.caller import problem

# A recipe can fit its schema and still contradict itself, and ids must exist.
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
]


def test_schemathesis_finds_no_fault(deployment, api, case, tmp_path):
    job = api.finish(api.upload_case(*case))
    ids = {"models": job["model_id"], "datasets": job["dataset_id"], "jobs": job["id"]}
    # Reads go to things that exist, so that real answers are held to their schemas.
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path-regex = "^/v1/session"\nchecks.ignored_auth.enabled = false\n'
        + "".join(
            f'[[operations]]\ninclude-path-regex = "^/v1/{kind}/"\ninclude-method = "GET"\n'
            f'parameters = {{ "path.id" = "{known}" }}\n'
            for kind, known in ids.items()
        )
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.base_url}/openapi.json"]
    command += ["--header", f"Authorization: {api.headers['authorization']}"]
    command += ["--checks", ",".join(CHECKS), "--phases", "examples,fuzzing"]
    command += ["--max-examples", "8", "--seed", "1", "--suppress-health-check", "all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_document_has_summaries_valid_examples_and_every_error(api):
    response = api.get("/openapi.json")
    document = response.json()
    for methods in document["paths"].values():
        for operation in methods.values():
            assert operation["summary"]
            assert "500" in operation["responses"]
    assert {code for code in PROBLEMS if f"`{code}`" not in response.text} == {"method_not_allowed"}
    assert problem(api.put("/v1/jobs")) == (405, "method_not_allowed")
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) <= set(schemas)
    for schema in schemas.values():
        for example in schema.get("examples", ()):
            jsonschema_rs.validate(schema | {"components": document["components"]}, example)


def test_docs_load_nothing_from_elsewhere(api):
    addresses = re.findall(r'(?:src|href)="([^"]*)"', api.get("/docs").text)
    assert len(addresses) >= 2
    assert all(url.startswith("/") and api.get(url).is_success for url in addresses)
