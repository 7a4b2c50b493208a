import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from service.storage.database import Database
from testkit.builder import write_case
from testkit.caller import Caller
from testkit.servers import Service
from tests.stacks import new_key, postgres, redis_server, s3  # noqa: F401

PATIENCE_MS = 90_000  # only ends a test that would hang


@pytest.fixture(scope="package")
def playwright():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="package")
def browser(playwright):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not on PATH; .ci/install-browser installs it")
    return playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A test fails on any console error that it leaves in `page.errors`."""
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.errors = []
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        yield page
    assert page.errors == []


@pytest.fixture
def audit(page):
    """Checks that the page has no serious axe-core violation and fits its window."""
    axe = Axe()

    def check():
        violations = axe.run(page).response["violations"]
        assert [
            (violation["id"], node["html"], node["failureSummary"])
            for violation in violations
            if violation["impact"] in ("serious", "critical")
            for node in violation["nodes"]
        ] == []
        assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")

    return check


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.fixture(scope="package")
def idle_service(tmp_path_factory):
    """It has no worker, so its jobs stay queued. `new_key(project)` makes a key for it."""
    with Service(tmp_path_factory.mktemp("idle"), workers=0) as running:
        database = Database(f"sqlite:///{running.data_dir}/fewbits.db")
        running.new_key = lambda project=None: new_key(database, project)
        yield running
        database.engine.dispose()


@pytest.fixture
def project(page, idle_service):
    """A caller in an empty project of the idle service, to which the browser is signed in."""
    key = idle_service.new_key()
    page.request.post(f"{idle_service.url}/v1/session", data={"key": key})
    with Caller(idle_service.url, key) as caller:
        caller.address = f"{idle_service.url}/#"
        yield caller


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """The bytes of a small model and of its data, by name."""
    return {path.name: path.read_bytes() for path in write_case(tmp_path_factory.mktemp("case"))}
