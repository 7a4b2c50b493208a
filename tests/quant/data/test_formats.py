import pickle
import subprocess
import sys

import pytest

from quant.api.errors import InputError
from quant.data.formats import identify


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (pickle.dumps([1]), "pickle"),
        (b"\x1c\0\0\0TFL3", "model"),
        (bytes(range(256)), "no known format"),
        (b"hello", "no numbers"),
        (b"PK\x03\x04 cut short", "truncated"),
    ],
)
def test_what_is_plainly_not_data_is_refused(tmp_path, content, cause):
    (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        identify(tmp_path / "data.npz")


def test_telling_a_format_needs_no_numpy():
    script = "import sys, quant.data.formats; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
