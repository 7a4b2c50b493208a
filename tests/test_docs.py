"""Runs the examples in the README and docs/.

A page's `sh` and `python` blocks run in order in a scratch folder, with a real service in the place
of port 8000. The folder holds `example/`, unless the page makes it. Shell blocks share their
variables, and so do Python blocks. A `json` block must parse, and `json recipe` be a valid recipe.
A block after `<!-- not run: REASON -->` only has its `fewbits` commands parsed.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fewbits.cli import parse
from quant.api.recipe import parse_recipe
from testkit.servers import FEWBITS, Service, environment

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *<!-- not run: [^\n]+ -->\n)?( *)```([^\n]*)\n(.*?)^ *```$", re.M | re.S)
NOT_CODE = {"text", "cpp", "c", "yaml", "toml", "ini", "nginx", "csv", "http", "mermaid", "diff"}


def blocks(page):
    """Each block's language, its code, and whether it is to be run."""
    for excuse, indent, language, code in BLOCK.findall(page.read_text("utf-8")):
        yield language, re.sub(f"(?m)^{indent}", "", code), not excuse


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "example"
    subprocess.run([*FEWBITS, "example", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_are_well_formed_and_links_lead_somewhere(page):
    for language, code, runs in blocks(page):
        assert language in {"sh", "python", "json", "json recipe"} | NOT_CODE, code
        if language == "json":
            json.loads(code)
        elif language == "json recipe":
            parse_recipe(json.loads(code))
        elif language == "python":
            compile(code, page.name, "exec")
        elif language == "sh" and not runs:
            lines = code.replace("\\\n", " ")
            for arguments in re.findall(
                r"(?m)(?:^|bin/|run |\$\(|=\S+ )fewbits ([^|&>)\n]+)", lines
            ):
                parse(shlex.split(arguments, comments=True))
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", BLOCK.sub("", page.read_text("utf-8"))):
        assert (page.parent / target).exists(), target


def runnable(page):
    return [(kind, code) for kind, code, runs in blocks(page) if runs and kind in ("sh", "python")]


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, example, service, tmp_path, monkeypatch):
    steps = runnable(page)
    if not any("fewbits example" in code for _, code in steps):
        shutil.copytree(example, tmp_path / "example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEWBITS_SERVER", service.url)
    path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
    variables = environment(PATH=path, server=service.url, data_dir=tmp_path / "fewbits-data")
    names = {"__name__": "__main__"}
    for language, code in steps:
        code = re.sub(r"(127\.0\.0\.1|localhost):8000", f"127.0.0.1:{service.port}", code)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            variables = shell(code, variables)


def shell(code, variables):
    """Run a block until a command fails, and give the variables that it left."""
    script = f"set -aeo pipefail\n{code}\nenv -0 > .variables"
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
    return dict(entry.split("=", 1) for entry in Path(".variables").read_text().split("\0")[:-1])
