import json
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from quant.api.errors import FewbitsError, InputError
from quant.api.requests import InspectData, Quantize
from quant.process.child import Limits, run
from quant.process.spawn import Child, Launcher
from quant.system.outputs import replacing

SCRIPTED = ["tests.quant.process.scripted_engine"]


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
        patch.setenv("FEWBITS_DATABASE_URL", "postgresql://user:secret@db/fewbits")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        yield


@pytest.fixture(scope="module")
def launcher(environment):
    warm = Launcher(SCRIPTED)
    yield warm
    warm.close()


@pytest.fixture(params=["started", "forked"])
def child(request, launcher):
    return Child(launcher) if request.param == "forked" else Child(preload=SCRIPTED)


def assert_ends(pid):
    for _ in range(1000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        threading.Event().wait(0.02)
    pytest.fail(f"process {pid} lives on")


def test_answers_with_progress_and_log_and_without_secrets(child, tmp_path, capfd):
    fractions, log = [], []
    answer = run(
        InspectData(data="fine"),
        child=child,
        progress=lambda stage, fraction: fractions.append(fraction),
        log=log.append,
        scratch_dir=tmp_path,
    )
    assert (fractions, "".join(log)) == ([0.5], "chatter\n")
    assert "secret" not in answer.format
    assert json.loads(answer.format)["OPENBLAS_NUM_THREADS"] == "1"
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "limits", "code"),
    [
        ("refuse", Limits(), "bad_data"),
        ("bug", Limits(), "internal_error"),
        ("abort", Limits(), "crashed"),
        ("kill", Limits(), "killed"),
        ("sleep", Limits(seconds=0.2), "time_limit"),
        ("hog", Limits(memory_bytes=200 << 20), "memory_limit"),
    ],
)
def test_each_failure_has_its_code_and_spares_the_old_output(child, tmp_path, script, limits, code):
    output = tmp_path / "out.tflite"
    output.write_bytes(b"old")
    with pytest.raises(FewbitsError) as caught:
        run(Quantize(model=script, output=str(output)), child=child, limits=limits)
    assert caught.value.code == code
    assert isinstance(caught.value, InputError) == (script == "refuse")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_cancel_ends_the_process(child):
    cancel, pids = threading.Event(), []

    def progress(pid, _):
        pids.append(int(pid))
        cancel.set()

    with pytest.raises(FewbitsError, match="cancelled"):
        run(InspectData(data="sleep"), child=child, progress=progress, cancel=cancel)
    assert_ends(pids[0])


def test_jobs_share_no_process(launcher):
    seen = [run(InspectData(data="fine"), child=Child(launcher)).samples for _ in range(3)]
    assert seen == [1, 1, 1]


def test_a_killed_launcher_is_replaced(launcher):
    launcher._process.kill()
    launcher._process.wait()
    assert run(InspectData(data="fine"), child=Child(launcher)).samples == 1


def test_the_output_keeps_the_permissions_of_the_file_it_replaces(tmp_path):
    (output := tmp_path / "out").touch(0o600)
    with replacing(output) as staged:
        staged.write_text("new")
        assert not staged.parent.stat().st_mode & 0o077
    assert (output.read_text(), output.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_namesake_on_the_search_path_does_not_hide_the_engine(tmp_path, monkeypatch):
    (tmp_path / "quant.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".", prepend=":")
    assert run(InspectData(data="fine"), child=Child(preload=SCRIPTED)).samples == 1


def test_an_engine_that_cannot_start_is_not_said_to_lack_memory(tmp_path, monkeypatch):
    (tmp_path / "msgspec.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with closing(Launcher()) as broken, pytest.raises(FewbitsError, match="did not start"):
        run(InspectData(data="fine"), child=Child(broken))


def test_windows_is_told_its_ways_out(monkeypatch):
    monkeypatch.setattr("quant.process.spawn.os", SimpleNamespace(name="nt"))
    with pytest.raises(FewbitsError, match="WSL"):
        Launcher()


@pytest.mark.parametrize("start", ["Child(preload=SCRIPTED)", "Child(Launcher(SCRIPTED))"])
def test_ends_with_its_parent_and_ignores_modules_in_the_working_folder(tmp_path, start):
    for name in ("quant", "service", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    program = f"""
import sys
from pathlib import Path
from quant.process.child import Child, InspectData, run
from quant.process.spawn import Launcher
SCRIPTED = {SCRIPTED}
def progress(pid, _):
    print(pid, "numpy" in sys.modules, flush=True)
run(InspectData(data="sleep"), child={start}, progress=progress, scratch_dir=Path())
"""
    command = [sys.executable, "-P", "-c", program]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        pid, numpy_loaded = parent.stdout.readline().split()
        parent.kill()
    assert numpy_loaded == "False"
    assert_ends(int(pid))
