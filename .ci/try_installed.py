"""Runs jobs through an installed fewbits, in the working folder, as the manual's reader would."""

import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import fewbits

FEWBITS = str(Path(sys.executable).with_name("fewbits"))


def run(*arguments: str) -> None:
    subprocess.run([FEWBITS, *arguments], check=True, stdout=subprocess.DEVNULL)


def use(url: str) -> None:
    with fewbits.Client(url) as client:
        for model in ("model.tflite", "model.onnx", "qat_model.h5"):
            result = client.quantize(f"example/{model}", "example/data.npz", output="out.tflite")
            assert result.report.verdict == "ok", (model, result.report.findings)
        job = next(iter(client.jobs()))
    parts = ("events", "report.html", "statistics.csv", "model.cc")
    for path in ("", "metrics", "openapi.json", *(f"v1/jobs/{job.id}/{part}" for part in parts)):
        with urllib.request.urlopen(f"{url}/{path}") as answer:
            assert answer.read(), path


run("example", "example")
run("quantize", "example/model.tflite", "--data", "example/data.npz", "-o", "int8.tflite")
serve = [FEWBITS, "serve", "--port", "0", "--data-dir", "data"]
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as service:
    try:
        assert service.stdout
        address = re.search(r"http://\S+", service.stdout.readline())
        assert address, "the service did not start"
        use(address.group())
        run("backup", "backup", "--data-dir", "data")
        run("restore", "backup", "--data-dir", "restored")
    finally:
        service.terminate()
