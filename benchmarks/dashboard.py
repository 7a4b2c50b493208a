"""Times a job's page in Chromium, from a cold cache until its charts are painted.

python -m benchmarks.dashboard http://127.0.0.1:8000/#/jobs/ID
"""

from __future__ import annotations

import argparse
import shutil
import statistics

from playwright.sync_api import Browser, sync_playwright

RUNS = 7
# Runs before the page's own scripts. A frame's callback comes before its paint, a timer after.
STOPWATCH = """window.usable = new Promise((resolve) => {
  const look = () => document.querySelector("fewbits-chart")?.chart
    ? setTimeout(() => resolve(performance.now()))
    : requestAnimationFrame(look);
  look();
});"""


def milliseconds_until_usable(browser: Browser, address: str) -> float:
    with browser.new_context() as context:
        page = context.new_page()
        page.add_init_script(STOPWATCH)
        page.goto(address)
        return float(page.wait_for_function("() => window.usable").json_value())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    address = parser.parse_args().address
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        times = [milliseconds_until_usable(browser, address) for _ in range(RUNS)]
    print(f"median {statistics.median(times):.0f} ms, from {min(times):.0f} to {max(times):.0f}")


if __name__ == "__main__":
    main()
