import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from testkit.servers import Service

PATIENCE_MS = 90_000  # only ends a test that would hang


@pytest.fixture(scope="package")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not on PATH; .ci/install-browser installs it")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A test fails on any console error that it leaves in `page.errors`."""
    with browser.new_context() as context:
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
