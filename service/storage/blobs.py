"""Uploaded files, in a folder or in an S3-compatible store."""

from __future__ import annotations

import contextlib
import errno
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
from service import trust
from service.logs import log
from service.settings import Settings
from service.storage.folders import flush, has_digest
from service.storage.space import require_room


def open_blobs(settings: Settings) -> FolderBlobs | S3Blobs:
    url = settings.uploads_url or str(settings.data_dir / "uploads")
    if url.startswith("s3://"):
        return S3Blobs(url, settings.ca_file)
    return FolderBlobs(Path(unquote(urlsplit(url).path) if url.startswith("file://") else url))


class MissingBlob(FewbitsError):
    def __init__(self) -> None:
        remedy = "Delete it and upload it again; every process needs the same FEWBITS_UPLOADS_URL."
        super().__init__("upload_missing", f"An upload's file is not in the store. {remedy}")


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def put(self, blob: str, file: Path) -> None:
        """Take the file over. On one file system that is a rename, whatever its size."""
        self.check()
        if file.stat().st_dev != self._root.stat().st_dev:
            require_room(self._root, file.stat().st_size)
        with _reaching_folder():
            shutil.move(file, self._root / blob)
        flush(self._root / blob)
        flush(self._root)

    def fetch(self, blob: str, cache: Path) -> Path:
        """A local path to read. Only a remote store puts a copy in the folder `cache`."""
        if not (self._root / blob).exists():
            raise MissingBlob
        return self._root / blob

    def delete(self, blob: str) -> None:
        (self._root / blob).unlink(missing_ok=True)

    def check(self) -> None:
        with _reaching_folder():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_room(self._root)


class S3Blobs:
    """The endpoint and the credentials come from the usual AWS_* variables."""

    def __init__(self, url: str, ca_file: Path | None) -> None:
        options: obstore.store.ClientConfig = {
            "allow_http": True,  # if the operator's endpoint says so
            "timeout": timedelta(hours=1),  # it covers a whole download, however large
            "read_timeout": timedelta(seconds=30),
        }
        if ca_file:
            options["root_certificate"] = ca_file.read_bytes()
        self._store = obstore.store.S3Store.from_url(
            url,
            client_options=options,
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=30)},
        )

    def put(self, blob: str, file: Path) -> None:
        with _reaching_s3():
            self._store.put(blob, file, chunk_size=8 << 20, max_concurrency=3)

    def fetch(self, blob: str, cache: Path) -> Path:
        copy = cache / blob
        if not has_digest(copy, blob.partition(".")[0]):  # absent, or damaged in the cache
            with _reaching_s3(), tempfile.TemporaryDirectory(dir=cache) as folder:
                with Path(folder, blob).open("wb") as partial:
                    partial.writelines(self._store.get(blob).stream(4 << 20))
                    partial.flush()
                    os.fsync(partial.fileno())
                Path(folder, blob).replace(copy)
        return copy

    def delete(self, blob: str) -> None:
        with contextlib.suppress(MissingBlob), _reaching_s3():
            self._store.delete(blob)

    def check(self) -> None:
        with _reaching_s3():
            self._store.list_with_delimiter("readiness")


def _unavailable(error: Exception, cause: str) -> FewbitsError:
    log.warning("storage.failed", cause=str(error).partition("\n")[0])
    return FewbitsError("storage_unavailable", f"The store of uploads {cause}")


@contextlib.contextmanager
def _reaching_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise
        cause = f"is unusable ({error.strerror}). The operator must check FEWBITS_UPLOADS_URL."
        raise _unavailable(error, cause) from None


@contextlib.contextmanager
def _reaching_s3() -> Iterator[None]:
    refusals = (obstore.exceptions.PermissionDeniedError, obstore.exceptions.UnauthenticatedError)
    try:
        yield
    except (FileNotFoundError, obstore.exceptions.BaseError) as error:
        # obstore has one error for any 404. S3's own code is in its text.
        if "NoSuchBucket" in str(error):
            cause = "has no such bucket. The operator must make it, or mend FEWBITS_UPLOADS_URL."
        elif isinstance(error, FileNotFoundError):
            raise MissingBlob from None
        elif isinstance(error, refusals):
            cause = "refuses the service. The operator must check its AWS_* credentials."
        elif trust.is_distrust(error):
            cause = f"is not trusted, which the operator must mend. {trust.ADVICE}"
        else:
            cause = "is away. Try again shortly."
        raise _unavailable(error, cause) from None
