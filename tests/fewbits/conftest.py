import pytest

from fewbits.cli import main
from testkit.builder import write_case
from testkit.servers import Service


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Work in a folder that holds model.tflite and data.npz."""
    monkeypatch.chdir(tmp_path)
    for name in ("FEWBITS_SERVER", "FEWBITS_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return write_case(tmp_path)


@pytest.fixture
def command(case, capsys):
    """Runs a command line, and gives its exit status, output and error output."""

    def run(line, *more):
        status = main([*line.split(), *more])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as running:
        yield running
