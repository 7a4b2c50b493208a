import pickle
import shutil
import struct
import zipfile

import pytest

from quant.api.errors import InputError
from quant.data import describe
from quant.importers.formats import identify


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_a_pickle_is_named_and_not_loaded(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "upload", "w") as archive:
        archive.writestr("weights/data.pkl", pickle.dumps(Trap()))
    with pytest.raises(InputError, match=r"PyTorch checkpoint.*torch\.onnx\.export"):
        identify(path)
    with pytest.raises(InputError, match=r"PyTorch's pickle.*np\.savez"):
        describe(path)


def test_safetensors_are_named_alone_and_in_a_folder_or_a_zip(tmp_path):
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    (folder := tmp_path / "bert").mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(InputError, match=r"\.safetensors file.*torch\.onnx\.export"):
        identify(folder / "model.safetensors")
    shutil.make_archive(folder, "zip", tmp_path, "bert")
    for path in (folder, tmp_path / "bert.zip"):
        with pytest.raises(InputError, match="from_pretrained"):
            identify(path)
