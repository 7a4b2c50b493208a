"""What a person does on a page."""

import base64
import json
import re
import shlex

from playwright.sync_api import expect

PHONE = {"width": 375, "height": 700}
CHART_POINTS = "(element) => element.chart.data.datasets[0].data.length"
_DROP = """(zone, files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, bytes] of files) {
    dataTransfer.items.add(new File([Uint8Array.fromBase64(bytes)], name));
  }
  zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def group(page, name):
    return page.get_by_role("group", name=name, exact=True)


def heading(page, name):
    return page.get_by_role("heading", name=name)


def drop(page, zone, files):
    """`files` has the bytes of each name."""
    encoded = [[name, base64.b64encode(content).decode()] for name, content in files.items()]
    group(page, zone).evaluate(_DROP, encoded)


def download(page, name):
    with getattr(page, "page", page).expect_download() as pending:
        link(page, name).click()
    return pending.value.path()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(button(page, "Sign out")).to_be_visible()


def copied_request(page):
    """The body of the curl command on show."""
    return json.loads(shlex.split(group(page, "curl command").inner_text())[-1])


def shown_job(page):
    page.wait_for_url(re.compile("#/jobs/job_"))
    return page.url.rpartition("/")[2]


def forgive(page, *statuses):
    """Chromium logs every 4xx and 5xx answer, also one that the page handles."""
    logged = [error for error in page.errors if any(str(status) in error for status in statuses)]
    assert logged
    page.errors[:] = [error for error in page.errors if error not in logged]
