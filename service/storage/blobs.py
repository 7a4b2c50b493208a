"""Uploaded files, in a folder or in an S3-compatible store."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote, urlsplit

import obstore.exceptions
import obstore.store

from quant.api.errors import FewbitsError
from service.logs import log


def open_blobs(url: str) -> FolderBlobs | S3Blobs:
    if url.startswith("s3://"):
        return S3Blobs(url)
    return FolderBlobs(Path(unquote(urlsplit(url).path) if url.startswith("file://") else url))


def _missing() -> FewbitsError:
    remedy = "Delete it and upload it again; every process needs the same FEWBITS_UPLOADS_URL."
    return FewbitsError("upload_missing", f"An upload's file is not in the store. {remedy}")


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def put(self, blob: str, file: Path) -> None:
        """Take the file over. On one file system that is a rename, whatever its size."""
        self.check()
        shutil.move(file, self._root / blob)
        for path in (self._root / blob, self._root):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def fetch(self, blob: str, cache: Path) -> Path:
        """A local path to read. Only a remote store puts a copy in the folder `cache`."""
        if not (self._root / blob).exists():
            raise _missing()
        return self._root / blob

    def delete(self, blob: str) -> None:
        (self._root / blob).unlink(missing_ok=True)

    def check(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)


class S3Blobs:
    """The endpoint and the credentials come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        self._store = obstore.store.S3Store.from_url(
            url,
            client_options={
                "allow_http": True,  # if the operator's endpoint says so
                "timeout": timedelta(hours=1),  # it covers a whole download, however large
                "read_timeout": timedelta(seconds=30),
            },
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=30)},
        )

    def put(self, blob: str, file: Path) -> None:
        with _reaching_s3():
            self._store.put(blob, file, chunk_size=8 << 20, max_concurrency=3)

    def fetch(self, blob: str, cache: Path) -> Path:
        copy = cache / blob
        if not copy.exists():
            with _reaching_s3(), tempfile.TemporaryDirectory(dir=cache) as folder:
                with Path(folder, blob).open("wb") as partial:
                    partial.writelines(self._store.get(blob).stream(4 << 20))
                    partial.flush()
                    os.fsync(partial.fileno())
                Path(folder, blob).replace(copy)
        return copy

    def delete(self, blob: str) -> None:
        with _reaching_s3(), contextlib.suppress(FileNotFoundError):
            self._store.delete(blob)

    def check(self) -> None:
        with _reaching_s3():
            self._store.list_with_delimiter("readiness")


@contextlib.contextmanager
def _reaching_s3() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise _missing() from None
    except obstore.exceptions.BaseError as error:
        log.warning("storage.failed", cause=str(error).partition("\n")[0])
        message = "The store of uploads is away. Try again shortly."
        raise FewbitsError("storage_unavailable", message) from None
