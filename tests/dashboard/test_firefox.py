"""The main path in Firefox. Playwright cannot drive the ESR build, so Selenium does."""

import hashlib
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.by import By

from testkit.builder import write_case
from testkit.caller import Caller
from testkit.servers import program, until
from tests.stacks import require


def test_from_upload_to_download(service, tmp_path):
    require("firefox-esr", "geckodriver")
    model, data = write_case(tmp_path, seed=21)
    options = webdriver.FirefoxOptions()
    options.binary_location = str(Path(program("firefox-esr")).resolve())
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)  # the folder named here
    options.set_preference("browser.download.dir", str(tmp_path))
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as firefox:
        firefox.implicitly_wait(90)  # only ends a test that would hang
        firefox.get(f"{service.url}/#/new")
        for label, path in (("Model", model), ("Calibration data", data)):
            firefox.find_element(By.CSS_SELECTOR, f"[aria-label='{label} file']").send_keys(
                str(path)
            )
        firefox.find_element(By.XPATH, "//button[.='Quantize']").click()
        firefox.find_element(By.LINK_TEXT, "Download .tflite").click()
        with Caller(service.url) as api:
            job = api.job(firefox.current_url.rpartition("/")[2])
        saved = tmp_path / "model_quantized.tflite"
        until(lambda: saved.exists() and saved.stat().st_size == job["bytes"])
        assert hashlib.sha256(saved.read_bytes()).hexdigest() == job["sha256"]
        assert job["dataset_name"] == "data.npz"
        points = "return document.querySelector('fewbits-chart').chart.data.datasets[0].data.length"
        assert firefox.execute_script(points) >= 5
