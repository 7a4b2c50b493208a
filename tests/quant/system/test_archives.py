import io
import tarfile
import zipfile

import pytest

from quant.api.errors import InputError
from quant.backends.litert import reader
from quant.backends.litert.writer import serialize
from quant.system import archives
from testkit.builder import small_classifier

KINDS = ["zip", "tar", "tar:gz", "tar:bz2", "tar:xz"]


def packed(folder, kind, files):
    """A content of None makes a link."""
    path = folder / "upload"
    if kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = (0o120777 if content is None else 0o100644) << 16
                archive.writestr(member, content or b"", zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, f"w:{kind[4:]}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content or b"")
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
            archive.addfile(member, io.BytesIO(content or b""))
    return path


def unpacked(path):
    folder = path.with_name("out")
    archives.unpack(path, folder)
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize("kind", KINDS)
def test_files_land_inside_the_folder_without_the_strays(tmp_path, kind):
    strays = dict.fromkeys(["__MACOSX/a", "b/.DS_Store", "._a", "b/Thumbs.db"], b"junk")
    path = packed(tmp_path, kind, {"./a": b"1", "b\\c": b"2", f"{tmp_path}/d": b"3"} | strays)
    assert archives.kind(path) == kind[:3]
    assert unpacked(path) == {"a": b"1", "b/c": b"2", f"{tmp_path}/d"[1:]: b"3"}


def test_other_things_are_no_archives(tmp_path):
    (tmp_path / "zeros.zip").write_bytes(bytes(2000))
    assert archives.kind(tmp_path / "zeros.zip") is archives.kind(tmp_path) is None


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"../escaped": b"1"}, "leads outside"),
        ({"a/" * 40 + "b": b"1"}, "folders deep"),
        ({"link": None}, "is a link"),
        ({"a": b"1", "a/b": b"2"}, "damaged"),
        (dict.fromkeys("abcdef", b""), "more than 5 files"),
        ({"zeros": bytes(20_000)}, "unpacks to"),
    ],
)
def test_refusals(tmp_path, monkeypatch, kind, files, cause):
    monkeypatch.setattr(archives, "MAX_ENTRIES", 5)
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 15_000)
    with pytest.raises(InputError, match=cause):
        unpacked(packed(tmp_path, kind, files))
    assert {path.name for path in tmp_path.iterdir()} == {"upload", "out"}


def test_a_small_archive_may_not_unpack_to_a_huge_one():
    archives.check_limits(1, 100 << 30, 1 << 30)
    with pytest.raises(InputError, match="unpacks to"):
        archives.check_limits(1, 10 << 30, 10 << 20)


def test_a_huge_tar_header_is_not_read(tmp_path):
    with pytest.raises(InputError, match="header claims"):
        unpacked(packed(tmp_path, "tar:gz", {"a" * 2_000_000: b""}))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_archive_never_loses_files_in_silence(tmp_path, kind):
    path = packed(tmp_path, kind, {name: name.encode() * 512 for name in "abc"})
    content = path.read_bytes()[:3072]
    for eighths in range(1, 8):
        path.write_bytes(content[: len(content) * eighths // 8])
        with pytest.raises(InputError):
            unpacked(path)
    if kind == "tar":
        path.write_bytes(content[:2048])  # exactly between two files
        with pytest.raises(InputError, match="end mark"):
            unpacked(path)


def test_a_folders_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "a").write_text("1")
    (tmp_path / ".DS_Store").write_text("1")
    (tmp_path / "b").symlink_to(tmp_path / "a")
    (tmp_path / "again").symlink_to(tmp_path)
    assert archives.files_below(tmp_path) == ["a", "b"]


def test_a_models_appended_archive_is_checked_as_the_model_is_read(tmp_path, monkeypatch):
    model = small_classifier()
    model.appended = packed(tmp_path, "zip", {"labels.txt": b"cat\ndog"}).read_bytes()
    content = serialize(model)
    with pytest.raises(InputError, match="appended to it cannot be read"):
        reader.read(content.replace(b"labels.txt", b"damage.txt", 1))
    monkeypatch.setattr(reader, "MAX_APPENDED_BYTES", 5)
    with pytest.raises(InputError, match="the limit"):
        reader.read(content)


@pytest.mark.parametrize("kind", KINDS)
def test_too_many_entries_are_refused_before_they_are_listed_or_written(
    tmp_path, kind, monkeypatch
):
    monkeypatch.setattr(archives, "MANY_ENTRIES", 3)
    files = {f"{'é' * 120}{number}": bytes(40 * number) for number in range(20)}
    path = packed(tmp_path, kind, files)
    if kind == "zip":  # its end record says that it has one entry
        content = path.read_bytes()
        path.write_bytes(content[:-14] + b"\1\0\1\0" + content[-10:])
    with monkeypatch.context() as patch:
        patch.setattr(archives, "MAX_ENTRIES", 19)
        patch.setattr(zipfile, "ZipFile", None)
        with pytest.raises(InputError, match="more than 19 files"):
            unpacked(path)
    assert len(list((tmp_path / "out").iterdir())) < 3
    monkeypatch.setattr(archives, "MAX_ENTRIES", 20)
    assert unpacked(path) == files


def test_a_file_may_lie_as_many_folders_deep_as_the_limit_says(tmp_path):
    files = {"a/" * archives.MAX_DEPTH + "file": b"1"}
    assert unpacked(packed(tmp_path, "zip", files)) == files
    with pytest.raises(InputError, match="folders deep"):
        unpacked(packed(tmp_path, "zip", {"a/" * (archives.MAX_DEPTH + 1) + "file": b"1"}))
