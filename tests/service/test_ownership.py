"""The service removes only what it made, and takes a data folder's name as it is."""

import stat

import pytest

from service.settings import Settings
from service.stack import Stack
from service.storage.folders import Scratch, held
from tests.stacks import LocalCaller
from workers.cache import Cache


def test_the_operators_own_files_in_the_data_folder_stay(tmp_path, case):
    names = ["x", "0123456789abcdef", "model_0657d1c2a41f3b9c04e1a7b2d6", "odd \udcff"]
    own = [tmp_path / top / name / "a.npy" for top in ("cache", "scratch") for name in names]
    own += [tmp_path / "cache/b.txt", tmp_path / "scratch/b.txt", tmp_path / "uploads/b.txt"]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    stack = Stack(Settings(data_dir=tmp_path, cache_bytes=0))
    api, cache = LocalCaller(stack), Cache(stack)
    upload_id = api.upload("model", case[0])["id"]
    unmarked = tmp_path / "cache" / upload_id
    (unmarked / "engine").mkdir(parents=True)
    cache.adopt()
    cache.trim()
    stack.scratch.clear_abandoned()
    api.delete(f"/v1/models/{upload_id}")
    assert [file.read_text() for file in own] == ["mine"] * len(own)
    assert not unmarked.exists()


def test_scratch_clears_what_the_dead_left_and_spares_the_living(tmp_path):
    root, elsewhere = tmp_path / "scratch", tmp_path / "elsewhere"
    (elsewhere / "kept").mkdir(parents=True)
    with held(root / "abandoned") as abandoned:
        (abandoned / "link").symlink_to(elsewhere)
    with Scratch(root).folder() as folder:
        Scratch(root).clear_abandoned()
        assert list(root.iterdir()) == [folder]
    assert list(root.iterdir()) == []
    assert (elsewhere / "kept").exists()


@pytest.mark.parametrize("name", ["what?/data", "a%20b #1 [x]:é"])
def test_a_data_folder_is_a_path_and_its_database_is_private(tmp_path, case, name):
    folder = tmp_path / name
    folder.mkdir(0o755, parents=True)
    LocalCaller(Stack(Settings(data_dir=folder))).upload("model", case[0])
    assert all(folder in path.parents for path in tmp_path.rglob("*") if path.is_file())
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("fewbits.db*")} == {0o600}
