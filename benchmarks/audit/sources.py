"""Where models and data are published. Each is fetched once into a folder of sources."""

from __future__ import annotations

import subprocess
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Wheel:
    """A package on PyPI."""

    name: str
    version: str

    def read(self, sources: Path, path: str) -> bytes:
        pattern = f"{self.name.replace('-', '_')}-{self.version}-*.whl"
        if not any(sources.glob(pattern)):
            options = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", f"-d{sources}"]
            requirement = f"{self.name}=={self.version}"
            _output(sys.executable, "-m", "pip", "download", *options, requirement)
        with zipfile.ZipFile(next(sources.glob(pattern))) as wheel:
            return wheel.read(path)


@dataclass(frozen=True)
class GitHub:
    """A repository at one commit."""

    repository: str
    commit: str

    def read(self, sources: Path, path: str) -> bytes:
        return self._git(sources, "show", f"{self.commit}:{path}")

    def paths(self, sources: Path, folder: str) -> list[str]:
        listing = self._git(sources, "ls-tree", "-r", "--name-only", self.commit, folder)
        return listing.decode().splitlines()

    def _git(self, sources: Path, *arguments: str) -> bytes:
        clone = sources / self.repository.replace("/", "+")
        if not clone.exists():
            _output("git", "clone", "--bare", f"https://github.com/{self.repository}", clone)
        return _output("git", "-C", clone, *arguments)


@dataclass(frozen=True)
class Converted:
    """Weights on Hugging Face, of which `convert` makes the .tflite file of a named part."""

    repository: str
    convert: Callable[[str], bytes]

    def read(self, sources: Path, path: str) -> bytes:
        file = sources / f"{self.repository.replace('/', '+')}.{path}.tflite"
        if not file.exists():
            file.write_bytes(self.convert(path))
        return file.read_bytes()


@dataclass(frozen=True)
class Corpus:
    """The cases that `benchmarks.cases` prepared. Each one's case.json names its publisher."""

    def read(self, sources: Path, path: str) -> bytes:
        return self.folder(sources).joinpath(path).read_bytes()

    def folder(self, sources: Path) -> Path:
        return sources / "corpus"


@dataclass(frozen=True)
class File:
    source: Wheel | GitHub | Converted | Corpus
    path: str

    def read(self, sources: Path) -> bytes:
        return self.source.read(sources, self.path)


def mediapipe(path: str) -> File:
    return File(Wheel("mediapipe", "0.10.14"), f"mediapipe/modules/{path}.tflite")


def _output(*command: str | Path) -> bytes:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


CORPUS = Corpus()
