"""A page acts on what it shows, and keeps up with the service."""

import re

import httpx2
import pytest
from playwright.sync_api import expect

from testkit.builder import write_case
from testkit.caller import Caller
from tests.dashboard.actions import button, download, drop, forgive, group, heading, link, sign_in


@pytest.fixture
def submit(project, files):
    model = project.upload("model", files["model.tflite"], "model.tflite")["id"]
    return lambda **fields: project.submit({"model_id": model, **fields})


def test_a_tab_acts_only_for_the_project_that_it_shows(page, audit, idle_service, files):
    first, second = idle_service.new_key("first"), idle_service.new_key("second")
    page.goto(f"{idle_service.url}/#/new")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_label("API key")).to_have_accessible_description(re.compile("not known"))
    expect(page.get_by_role("main")).not_to_contain_text("Bearer")
    audit()
    sign_in(page, first)
    assert page.evaluate("() => document.cookie + JSON.stringify(localStorage)") == "{}"
    page.get_by_label("Name", exact=True).fill("a secret of the first")

    page.request.post(f"{idle_service.url}/v1/session", data={"key": second})  # as another tab
    drop(page, "Model", {"model.tflite": files["model.tflite"]})
    expect(heading(page, "The project has changed")).to_be_visible()
    forgive(page, 401, 409)
    for key in (first, second):
        with Caller(idle_service.url, key) as caller:
            assert caller.get("/v1/models").json()["items"] == []
    button(page, "Go on in second").click()
    expect(page.get_by_role("banner")).to_contain_text("second")
    expect(page.get_by_label("Name", exact=True)).to_have_value("")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0

    policy = httpx2.get(idle_service.url).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert httpx2.get(f"{idle_service.url}/static/%2e%2e/routes.py").status_code == 404


def test_the_list_follows_the_service_and_cancels_one_job(page, project, submit):
    page.goto(f"{project.address}/jobs")
    expect(heading(page, "Make your first integer model")).to_be_visible()
    jobs = [submit() for _ in range(22)]
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(20)
    with page.expect_response(re.compile("status=queued")):
        page.get_by_label("Status").select_option("queued")
    expect(link(page, "Older")).to_have_attribute("href", re.compile("queued"))

    button(page, "Cancel").first.hover()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(f"[data-key={jobs[-1]}]")).to_have_count(0)
    page.mouse.down(click_count=2)  # on the next job's button, which is now there
    page.mouse.up(click_count=2)
    link(page, "Older").click()
    expect(rows).to_have_count(1)
    assert project.get("/v1/summary").json()["jobs"]["cancelled"] == 1
    button(page, "Cancel").click()
    expect(rows).to_have_count(20)  # the newest, since this page is now empty

    page.get_by_label("Verdict").select_option("degraded")
    expect(page.get_by_text("No jobs here")).to_be_visible()
    project.post(f"/v1/jobs/{jobs[5]}/cancel")
    expect(page.locator(".tiles")).to_contain_text("19 jobs in the queue")

    running = {"status": "running", "progress": {"stage": "improve", "fraction": 0.4}}
    answer = {"items": [project.job(jobs[6]) | running], "next": None}
    page.route(re.compile("/v1/jobs[?]"), lambda route: route.fulfill(json=answer))
    expect(rows).to_contain_text("Searching for less error")


def test_dialogs_and_toasts_belong_to_their_page(page, project, submit):
    first, second = submit(name="job A"), submit(name="job B")
    page.goto(f"{project.address}/uploads")
    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("model.tflite")
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.locator("#toast")).to_contain_text("A queued or running job needs this file")
    page.goto(f"{project.address}/jobs/{first}")
    expect(heading(page, "Waiting for a worker")).to_be_visible()
    assert page.locator("#toast").inner_text() == ""

    project.post(f"/v1/jobs/{second}/cancel")
    page.goto(f"{project.address}/jobs/{second}")
    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("job B")
    page.go_back()
    expect(heading(page, "job A")).to_be_visible()
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.go_forward()
    expect(heading(page, "job B")).to_be_visible()
    button(page, "Rename").click()
    page.get_by_role("dialog").get_by_label("Name").fill("job C")
    page.keyboard.press("Enter")
    expect(heading(page, "job C")).to_be_visible()
    for answer in ("Keep", "Delete"):
        assert project.job(second)["name"] == "job C"
        button(page, "Delete").click()
        button(page.get_by_role("dialog"), answer).click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.goto(f"{project.address}/jobs/{second}")
    expect(page.get_by_role("main")).to_contain_text("It may have been deleted")
    forgive(page, 404, 409)


def test_compare_says_what_each_figure_was_measured_on(page, service, tmp_path):
    def model(seed):
        path, data = write_case(tmp_path, seed=seed)
        return api.upload_case(path, data) | {"model_name": "twin.tflite"}

    with Caller(service.url) as api:
        real, other = model(11), model(12)
        api.finish(other)
        override = {"match": "x" * 90 + "/differs_here", "scheme": "float32"}
        api.finish(real | {"eval_dataset_id": real["dataset_id"]})
        # Short pages stand for a model with hundreds of results.
        page.route(
            re.compile("limit=200"),
            lambda route: route.continue_(url=route.request.url.replace("limit=200", "limit=1")),
        )
        page.goto(f"{service.url}/#/compare")
        rows = group(page, "Results").locator("tbody tr")
        expect(rows).to_have_count(1)
        override["match"] += "|logits"
        recipe = {"scheme": "float16", "overrides": [override]}
        exact = api.finish(real | {"dataset_id": None, "recipe": recipe})
    expect(rows).to_have_count(2)
    expect(page.get_by_text("measured on different samples")).to_be_visible()
    button(page, "Worst SQNR").click()
    expect(rows).to_contain_text(["64 evaluation samples", "synthetic samples"])
    button(page, "Size").click()
    button(page, "Size").click()
    expect(page.locator("[aria-sort=descending]")).to_have_text("Size")
    row = rows.filter(has_text="synthetic")
    assert row.get_by_text("differs_here").evaluate("(e) => e.scrollWidth <= e.clientWidth")
    assert download(row, "Download").stat().st_size == exact["bytes"]

    page.locator(".picker summary").click()
    twins = page.get_by_role("link", name="twin.tflite").locator(".name").all_inner_texts()
    assert len(set(twins)) == 2


def test_an_upload_that_cannot_be_read_says_why(page, service, files):
    with Caller(service.url) as api:
        upload = api.upload("model", files["model.tflite"][:200], "cut.tflite")
        reason = api.get(f"/v1/models/{upload['id']}?wait=60").json()["error"]["message"]
    page.goto(f"{service.url}/#/uploads")
    row = page.get_by_role("row", name="cut.tflite")
    expect(row).to_contain_text(reason)
    expect(link(row, "Use")).to_have_count(0)
