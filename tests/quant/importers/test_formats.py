import shutil
import subprocess
import sys
import zipfile

import pytest

from quant.api.errors import InputError
from quant.importers.formats import identify
from testkit.builder import write_case


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"hello, world\n", "not a model"),
        (bytes(2000), "not a model"),
        (b"\x93NUMPY\x01\x00", "NumPy array"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x08\x01\x12\xa5\x03\n\x10", "rest of its folder"),
        (b'node {\n  name: "x"', "as text"),
        (b"PK\x03\x04 cut short", "truncated"),
    ],
)
def test_says_what_a_file_is_instead(tmp_path, content, words):
    (tmp_path / "upload").write_bytes(content)
    with pytest.raises(InputError, match=words):
        identify(tmp_path / "upload")


def test_refuses_missing_files_data_and_several_models(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        identify(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no model"):
        identify(write_case(tmp_path)[1])
    with zipfile.ZipFile(tmp_path / "two", "w") as archive:
        archive.writestr("a/saved_model.pb", "")
        archive.writestr("b/saved_model.pb", "")
    with pytest.raises(InputError, match=r"several models \(a and b\)"):
        identify(tmp_path / "two")


def test_goes_by_content_and_loads_a_tflite_without_tensorflow(tmp_path):
    path = shutil.move(write_case(tmp_path)[0], tmp_path / "model.h5")
    script = f"""
import sys, pathlib
from quant.importers import Recipe, identify, load
path = pathlib.Path({str(path)!r})
assert identify(path) == "tflite" and "numpy" not in sys.modules
assert load(path, Recipe()).format == "tflite" and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
