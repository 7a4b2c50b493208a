"""A thin caller of the REST API, for tests and benchmarks."""

from pathlib import Path

import httpx2

FAST = {"scheme": "w8a8", "effort": "fast"}


def problem(response):
    """The status and code of an error, which must be a problem document."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]


class Calls:
    def upload(self, kind, file, name=None):
        content = file if isinstance(file, bytes) else Path(file).read_bytes()
        name = name or ("upload" if isinstance(file, bytes) else Path(file).name)
        response = self.post(f"/v1/{kind}s", files={"file": (name, content)})
        assert response.status_code == 201, response.text
        return response.json()

    def upload_case(self, model, data):
        """The body of a job for this model and data."""
        ids = self.upload("model", model)["id"], self.upload("dataset", data)["id"]
        return {"model_id": ids[0], "dataset_id": ids[1], "recipe": FAST}

    def submit(self, body, **options):
        response = self.post("/v1/jobs", json=body, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id, wait=0):
        return self.get(f"/v1/jobs/{job_id}", params={"wait": wait}).raise_for_status().json()

    def finish(self, body):
        return self.job(self.submit(body), wait=120)

    def wait_for_inspections(self, body):
        for kind in ("model", "dataset"):
            self.get(f"/v1/{kind}s/{body[f'{kind}_id']}?wait=120").raise_for_status()


class Caller(Calls, httpx2.Client):
    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, timeout=150, trust_env=False)
