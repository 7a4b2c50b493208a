"""Fuzzes a reader with atheris. Anything but a result or an InputError is a fault.

    python -m benchmarks.fuzz tflite|arrays|archives|images|csv [--seconds 60] [--seeds FOLDER]

A run that takes over 10 s or 2 GB is a fault too. The input that showed one is saved in --out.
"""

from __future__ import annotations

import argparse
import io
import shutil
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

with atheris.instrument_imports(include=["quant"]):
    import quant.data.table_matching  # noqa: F401 - it would load later, with no instruments
    from quant.api.errors import InputError
    from quant.api.recipe import Preprocess, Recipe
    from quant.backends.litert.reader import read
    from quant.backends.litert.writer import serialize
    from quant.data import describe, open_samples, synthetic_samples
    from quant.data.findings import data_findings
    from quant.data.metadata import stated_preprocess
    from quant.ir.graph import Model, Op, Signature, Subgraph, Tensor
    from quant.ir.options import FullyConnected

BACKENDS = ("tflite", "arrays", "archives", "images", "csv")
MAX_INPUT_BYTES = 12_000
PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3)


def small_model() -> Model:
    x, y = Tensor("x", (1, 2, 2, 3)), Tensor("y", (1, 3))
    weights = Tensor.constant("weights", np.ones((3, 12)))
    op = Op("FULLY_CONNECTED", [x, weights, None], [y], FullyConnected())
    return Model([Subgraph([x], [y], [op])], [Signature("main", 0, {"x": 0}, {"y": 0})])


def read_model(content: bytes) -> None:
    model = read(content)
    for entry in model.entries():
        stated_preprocess(model, entry, 0)
        synthetic_samples(model, entry, 1)
    serialize(model)


def read_data(content: bytes, path: Path) -> None:
    path.write_bytes(content)
    with suppress(InputError):
        describe(path)
    model = small_model()
    data = open_samples(path, model, Recipe(preprocess=Preprocess(std=2)))
    data_findings(model, data, None)


def write_seeds(target: str, folder: Path) -> None:
    if target == "tflite":
        model, appended = small_model(), io.BytesIO()
        (folder / "plain").write_bytes(serialize(model))
        with zipfile.ZipFile(appended, "w") as archive:
            archive.writestr("labels.txt", "a\nb\nc")
        model.appended = appended.getvalue()
        (folder / "appended").write_bytes(serialize(model))
    elif target == "arrays":
        np.save(folder / "c.npy", PIXELS.astype(">f8"))
        np.save(folder / "fortran.npy", np.asfortranarray(PIXELS))
        np.savez(folder / "stored.npz", x=PIXELS, labels=np.eye(3))
        np.savez_compressed(folder / "deflated.npz", x=PIXELS, y=np.arange(3))
    elif target == "images":
        image = Image.fromarray(PIXELS[0])
        exif = image.getexif()
        exif[0x0112] = 6  # turned on its side
        for name in ("a.jpg", "a.png", "a.bmp", "a.webp"):
            image.save(folder / name, exif=exif)
        image.convert("P").save(folder / "palette.png")
    elif target == "csv":
        rows = [[f"f{n}" for n in range(12)] + ["label"], *[["0.5", "-1e3", "7"] * 4 + ["1"]] * 3]
        text = "\n".join(",".join(row) for row in rows)
        (folder / "point").write_text(text)
        (folder / "comma").write_text("Title\r\n\r\n" + text.replace(",", ";").replace(".", ","))
    else:
        with tempfile.TemporaryDirectory() as content:
            Path(content, "a").mkdir()
            Image.fromarray(PIXELS[0]).save(Path(content, "a", "0.png"))
            np.save(Path(content, "labels.npy"), [1])
            for kind in ("zip", "tar", "gztar"):
                shutil.make_archive(str(folder / "seed"), kind, content)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fuzz a reader with atheris.")
    parser.add_argument("target", choices=BACKENDS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seeds", type=Path, help="a folder of more files to start from")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "fewbits-fuzz"))
    given = parser.parse_args()
    found, scratch = given.out / given.target, given.out / f"{given.target}-scratch"
    for folder in (found, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    write_seeds(given.target, found)
    tempfile.tempdir = str(scratch)
    warnings.simplefilter("ignore")

    def attempt(content: bytes) -> None:
        with suppress(InputError):
            if given.target == "tflite":
                read_model(content)
            else:
                read_data(content, scratch / "data")

    limits = [f"-max_total_time={given.seconds}", f"-max_len={MAX_INPUT_BYTES}", "-timeout=10"]
    limits += ["-rss_limit_mb=2048", f"-artifact_prefix={given.out}/", "-print_final_stats=1"]
    folders = [str(folder) for folder in (found, given.seeds) if folder]
    atheris.Setup([sys.argv[0], *limits, *folders], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
