import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from fewbits.commands.quantize import GOALS, KINDS, WORD_FLAGS
from fewbits.summaries import SAMPLES, summary
from quant.api import recipe
from quant.api.report import CheckedOn, Report
from testkit.builder import Builder, write_case

QUANTIZE = "quantize model.tflite --data data.npz --effort fast"


def folder_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_quantize_writes_each_output_and_flags_override_the_file(command):
    fields = {"io": "uint8", "weights": {"num_bits": 7, "per_axis": True}}
    Path("recipe.json").write_text(json.dumps(fields))
    outputs = "-o out.tflite --report r.json --report r.HTML --c-array out.cc"
    status, out, err = command(
        f"{QUANTIZE} --recipe recipe.json --io int8 --no-per-axis {outputs}",
        "--input-grid",
        "x=1/32,-3",
    )

    assert status == 0
    assert Interpreter("out.tflite").get_input_details()[0]["dtype"] == np.int8
    assert Interpreter("out.tflite").get_input_details()[0]["quantization"] == (1 / 32, -3)
    report = json.loads(Path("r.json").read_text())
    assert report["recipe"]["weights"]["num_bits"] == 7
    assert report["recipe"]["weights"]["per_axis"] is False
    assert f"SQNR {report['sqnr_db']:.1f} dB" in out
    assert "calibrate" in err
    assert Path("r.HTML").read_text().startswith("<!doctype html>")
    assert Path("out.cc").read_text().count("0x") == Path("out.tflite").stat().st_size
    assert "out_input0_scale" in Path("out.h").read_text()

    assert json.loads(command("inspect out.tflite --json")[1])["quantized"] is True
    assert "tflite-micro takes it" in command("inspect out.tflite --target tflite-micro")[1]
    compared = command("compare model.tflite out.tflite --data data.npz --json")
    assert json.loads(compared[1])["checked_on"]["samples"] == 64


def test_a_missed_goal_exits_with_3_and_keeps_the_file(command):
    status, out, err = command(f"{QUANTIZE} --max-bytes 10 -q -o out.tflite")
    assert (status, err) == (3, "")
    assert "Verdict  ok" not in out
    assert Path("out.tflite").exists()


@pytest.mark.parametrize("flags", ["--json", "--report -", "--json --report - -q"])
def test_standard_output_holds_the_json_alone(command, flags):
    status, out, err = command(f"{QUANTIZE} -o out --report r.json {flags}")
    assert status == 0
    assert json.loads(out) == json.loads(Path("r.json").read_text())
    assert ("Verdict" in err) != ("-q" in flags)
    assert not Path("-").exists()


def test_compare_fails_on_a_degraded_file_when_asked(command):
    Path("other").mkdir()
    write_case(Path("other"), seed=1)
    line = "compare model.tflite other/model.tflite --data data.npz"
    assert [command(line)[0], command(line, "--check")[0]] == [0, 3]
    assert command("compare model.tflite model.tflite --data data.npz --check")[0] == 0
    judged = json.loads(command(line, "--json", "--judge", "logits=values")[1])
    assert judged["outputs"][0]["kind"] == "values"


OUTPUTS = ["out", "r.json", "out.cc", "out.h"]


def test_outputs_keep_their_permissions(command):
    for name in OUTPUTS:
        Path(name).touch(0o600)
    assert command(f"{QUANTIZE} -o out --report r.json --c-array out.cc")[0] == 0
    assert {Path(name).stat().st_mode & 0o777 for name in OUTPUTS} == {0o600}
    assert all(Path(name).stat().st_size for name in OUTPUTS)


def test_a_full_disk_leaves_the_old_reports_and_sources(command):
    for name in OUTPUTS:
        Path(name).write_text("old")

    def fill_the_disk():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # room for the model alone

    line = f"{QUANTIZE} -o out --c-array out.cc".split()
    done = subprocess.run(
        [sys.executable, "-m", "fewbits", *line], preexec_fn=fill_the_disk, capture_output=True
    )
    assert done.returncode == 1 and b"out.cc: File too large" in done.stderr
    assert [Path(name).read_text() for name in OUTPUTS[1:]] == ["old"] * 3
    assert not list(Path().glob(".*"))


def test_the_summary_opens_with_degraded_and_the_worst_output(command, tmp_path):
    net = Builder()
    x = net.input([1, 16])
    write_case(tmp_path, net.model(net.op("RELU", [x], name="kept"), net.dense(x, 9, name="hurt")))
    status, out, _ = command(f"{QUANTIZE} --scheme w8a8 --weight-bits 2 -o out --report r.json")
    assert status == 3 and "the worst output, hurt" in out.splitlines()[1]
    assert out.index("hurt: float32") < out.index("too many") < out.index("kept: float32")
    report = msgspec.json.decode(Path("r.json").read_bytes(), type=Report)
    report.verdict = "goal_missed"
    first, second, *_ = summary(report).lines()
    assert "degraded" in first and "goal missed" in second


def test_compare_takes_preprocess_from_a_recipe(command):
    np.save("raw.npy", np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), np.uint8))
    Path("recipe.json").write_text('{"preprocess": {"scale": 0.01}}')
    line = "compare model.tflite model.tflite --data raw.npy"
    status, _, err = command(line)
    assert status == 2 and "preprocess" in err
    assert "SQNR 200.0 dB" in command(f"{line} --recipe recipe.json")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o model.tflite", "also an input"),
        ("-o link", "also an input"),
        ("-o out --report data.npz", "also an input"),
        ("-o out --recipe recipe.json --report recipe.json", "also an input"),
        ("-o out --eval-data folder --report folder/part.npy", "part of the input"),
        ("-o out --report out", "two outputs"),
        ("-o out.h --c-array out.cc", "two outputs"),
        ("-o out --c-array out.h", "end out.h in .cc"),
        ("-o -", "standard output"),
        ("-o folder", "it is a folder"),
        ("-o out --report nowhere/r.json", "does not exist"),
        ("-o out --eval-data absent.npz", "absent.npz does not exist"),
        ("-o out --recipe absent.json", "No such file"),
        ("-o out --scheme w8a9", "Did you mean 'w8a8'"),
        ("-o out --weight-bits 9", "weights.num_bits"),
        ("-o out --min-sqnr-db nan", "JSON values only"),
        ("-o out --threads -1", "at least 1"),
        ("-o out --server localhost:8000", "not the address"),
    ],
)
def test_bad_input_exits_with_2_and_changes_nothing(command, arguments, message):
    Path("recipe.json").write_text("{}")
    Path("link").symlink_to("model.tflite")
    Path("folder").mkdir()
    Path("folder/part.npy").write_text("samples")
    before = folder_contents()
    status, out, err = command(f"{QUANTIZE} {arguments}")
    assert (status, out) == (2, "")
    assert message in err
    assert folder_contents() == before


def test_long_layer_names_show_the_part_that_differs(command, tmp_path):
    net, scope = (
        Builder(),
        "timm.models.vision_transformer.VisionTransformer/timm.layers.mlp.Mlp_mlp",
    )
    x = net.dense(net.input([1, 4]), 3, name=f"{scope}/torch.nn.modules.linear.Linear_fc1;1")
    write_case(tmp_path, net.model(net.op("RELU", [x], name="y")))
    out = command("inspect model.tflite --target ethos-u55")[1]
    assert "fc1" in out and "torch.nn" not in out


def test_a_bundle_has_no_c_array(command):
    Path("model.litertlm").write_bytes(b"LITERTLM")
    status, _, err = command("quantize model.litertlm -o out --c-array out.cc")
    assert status == 2 and "no C array" in err


def test_every_source_of_samples_has_its_words():
    assert set(SAMPLES) == set(get_args(get_type_hints(CheckedOn)["source"]))


def test_names_cannot_act_on_the_terminal(command, tmp_path):
    name = "x\x1b]0;title\x07\x9b2J\u202e\nVerdict  forged"
    net = Builder()
    write_case(tmp_path, net.model(net.dense(net.input([1, 4]), 3, name=name)))
    lines = (f"{QUANTIZE} -o out", "inspect model.tflite", "inspect model.tflite --json")
    for _, out, err in [*map(command, lines), command("inspect", name)]:
        assert "forged" in out + err
        assert (out + err).replace("\n", "").isprintable()
        assert "\nVerdict  forged" not in out + err


def test_the_process_draws_a_bar_loads_no_numpy_and_ignores_namesakes(case):
    for name in ("quant.py", "service.py", "workers.py"):
        Path(name).write_text("raise SystemExit('the wrong module')")
    terminal, screen = pty.openpty()
    line = [sys.executable, "-v", "-m", "fewbits", *QUANTIZE.split(), "-o", "out"]
    options = {"stdout": screen, "stderr": screen, "env": os.environ | {"PYTHONPATH": "."}}
    with subprocess.Popen([*line, "--report", "r.html"], **options) as process:
        os.close(screen)
        shown = b""
        with os.fdopen(terminal, "rb", 0) as reader, suppress(OSError):  # Linux ends it with EIO
            while chunk := reader.read(1 << 16):
                shown += chunk
    assert process.returncode == 0
    assert b"\rcalibrate " in shown
    assert b"import 'msgspec'" in shown
    assert b"import 'numpy'" not in shown and b"import 'fastapi'" not in shown


def test_a_fault_shows_no_traceback(command, monkeypatch):
    monkeypatch.setattr("fewbits.commands.inspect.run", lambda args: 1 / 0)
    status, _, err = command("inspect model.tflite")
    assert status == 1 and "ZeroDivisionError" in err and "Traceback" not in err


def test_help_imports_no_third_party_package():
    line = [sys.executable, "-X", "importtime", "-m", "fewbits", "quantize", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--scheme" in done.stdout
    assert not any(name in done.stderr for name in ("numpy", "msgspec", "httpx2", "tqdm"))


def test_help_lists_the_words_that_a_recipe_takes():
    for field, words in WORD_FLAGS.items():
        assert {*words.rpartition(": ")[2].split(", ")} == {*recipe._words_at(field, values=True)}
    assert KINDS.split(", ") == list(get_args(recipe.Kind))
    assert set(GOALS) == set(recipe.Goal.__struct_fields__)


def test_example_replaces_nothing_and_shows_no_chatter(command, monkeypatch):
    script = (
        "import os, sys; os.write(2, b'chatter'); "
        "open(sys.argv[1] + '/model.tflite', 'w').write('new')"
    )
    monkeypatch.setattr("fewbits.commands.example.WRITE", script)
    before = folder_contents()
    status, _, err = command("example .")
    assert status == 2 and "exists already" in err and "chatter" not in err
    assert folder_contents() == before
    assert [command("example new/folder")[0] for _ in range(2)] == [0, 0]
