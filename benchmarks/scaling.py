"""How the command's time and memory grow with the samples, the ops and the weights.

    python -m benchmarks.scaling [--only EXPERIMENT ...] [--case WORK/mobilenet_v2]

Models and data are made in code. `--shrink 20` makes everything small, to try the script.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.cases import Case
from benchmarks.processes import FEWBITS, Cost, median, run
from benchmarks.tables import print_table, save
from benchmarks.tools import Recipe, run_command
from quant.api.recipe import Effort
from quant.backends.litert.reader import read_file
from quant.backends.litert.writer import write
from quant.data import synthetic_samples
from quant.data.spool import spool
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.options import FullyConnected

IMAGE = (1, 64, 64, 3)

Job = Callable[[], Cost]
# What is compared, and the smaller and the larger job. Files last until the next is asked for.
Pairs = Iterator[tuple[str, Job, Job]]


@dataclass
class Bench:
    folder: Path
    effort: str
    shrink: int
    case: Case | None

    def model(self, layers: int, width: int, shape: tuple[int, ...] | None = None) -> Path:
        """A chain of dense layers."""
        random = np.random.default_rng(0)
        x = first = Tensor("x", shape or (1, width))
        ops = []
        for index in range(layers):
            values = random.standard_normal((width, x.size), np.float32) * (2 / x.size) ** 0.5
            weights, y = Tensor.constant(f"w{index}", values), Tensor(f"y{index}", (1, width))
            dense = FullyConnected(activation="RELU")
            ops.append(Op("FULLY_CONNECTED", [x, weights, None], [y], dense))
            x = y
        path = self.folder / f"dense_{layers}x{width}.tflite"
        with path.open("w+b") as file:
            write(Model([Subgraph([first], [x], ops)]), file)
        return path

    def seeded(self, path: Path, count: int) -> Path:
        model = read_file(path)
        return spool(synthetic_samples(model, model.entries()[0], count), self.folder)

    def job(self, model: Path, data: Path | None, **fields: object) -> Job:
        recipe: Recipe = {"scheme": "w8a8", "effort": self.effort} | fields
        return lambda: run_command(model, data, recipe, self.folder / "result.tflite")[0]

    def counts(self, smaller: int) -> tuple[int, int]:
        smaller = max(smaller // self.shrink, 2)
        return smaller, 10 * smaller


def samples(bench: Bench) -> Pairs:
    few, many = bench.counts(200)
    if bench.case:
        model, real = bench.case.model, list(bench.case.samples(bench.case.calibration))
        files = [spool((real[i % len(real)] for i in range(n)), bench.folder) for n in (few, many)]
    else:
        model = bench.model(8, 512, IMAGE)
        files = [bench.seeded(model, count) for count in (few, many)]
    name = bench.case.name if bench.case else "dense"
    yield f"{few} to {many} samples, {name}", bench.job(model, files[0]), bench.job(model, files[1])


def ops(bench: Bench) -> Pairs:
    few, many = bench.counts(200)
    small, large = bench.model(few, 64), bench.model(many, 64)
    data = bench.seeded(small, 100)
    yield f"{few} to {many} ops", bench.job(small, data), bench.job(large, data)


def weights(bench: Bench) -> Pairs:
    width = int(640 / bench.shrink**0.5)
    models = [bench.model(8, side) for side in (width, int(width * 10**0.5))]
    small, large = (bench.job(model, bench.seeded(model, 100)) for model in models)
    yield _sizes(models), small, large


def gigabyte(bench: Bench) -> Pairs:
    width = int(3536 / bench.shrink**0.5)
    models = [bench.model(layers, width) for layers in (2, 20)]
    small, large = (bench.job(model, None, scheme="weight-only") for model in models)
    yield f"{_sizes(models)}, weight-only", small, large


def _sizes(models: list[Path]) -> str:
    return " to ".join(f"{model.stat().st_size / 1e6:.0f}" for model in models) + " MB of weights"


def startup(bench: Bench) -> Pairs:
    numpy, usage = [sys.executable, "-c", "import numpy"], [FEWBITS, "--help"]
    yield "`import numpy` to `fewbits --help`", partial(run, numpy), partial(run, usage)


def formats(bench: Bench) -> Pairs:
    model, counts = bench.model(4, 128, IMAGE), bench.counts(200)
    small, large = (_in_every_format(count, bench.folder / str(count)) for count in counts)
    job = partial(bench.job, model, preprocess={"std": 255})
    for name in small:
        yield f"{counts[0]} to {counts[1]} samples, {name}", job(small[name]), job(large[name])


def _in_every_format(count: int, folder: Path) -> dict[str, Path]:
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (count, *IMAGE[1:]), np.uint8)
    for kind in ("npy", "jpg", "png"):
        (folder / kind).mkdir(parents=True)
    for index, image in enumerate(pixels):
        np.save(folder / "npy" / f"{index}.npy", image)
        for kind in ("jpg", "png"):
            Image.fromarray(image).save(folder / kind / f"{index}.{kind}")
    np.save(folder / "x.npy", pixels.astype(np.float32))
    np.savez(folder / "x.npz", x=pixels.astype(np.float32))
    np.savez_compressed(folder / "deflated.npz", x=pixels.astype(np.float32))
    np.savetxt(folder / "x.csv", pixels.reshape(count, -1), "%d", ",")
    return {
        ".npy": folder / "x.npy",
        ".npz": folder / "x.npz",
        "compressed .npz": folder / "deflated.npz",
        "folder of .npy": folder / "npy",
        "folder of JPEGs": folder / "jpg",
        "zip of JPEGs": Path(shutil.make_archive(str(folder / "jpg"), "zip", folder / "jpg")),
        "tar.gz of PNGs": Path(shutil.make_archive(str(folder / "png"), "gztar", folder / "png")),
        "CSV": folder / "x.csv",
    }


EXPERIMENTS = {
    pairs.__name__: pairs for pairs in (samples, ops, weights, gigabyte, startup, formats)
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how time and memory grow.")
    parser.add_argument("--only", nargs="+", choices=list(EXPERIMENTS), default=list(EXPERIMENTS))
    parser.add_argument("--case", type=Path, help="a prepared case, for `samples`")
    parser.add_argument("--effort", choices=get_args(Effort), default="fast")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    results = {}
    for name in given.only:
        with tempfile.TemporaryDirectory() as folder:
            case = Case(given.case.resolve()) if given.case else None
            bench = Bench(Path(folder), given.effort, given.shrink, case)
            for label, *jobs in EXPERIMENTS[name](bench):
                results[label] = [median([job() for _ in range(given.repeat)]) for job in jobs]
    print_table(
        f"Growth at effort {given.effort}",
        ["from, to", "s", "s", "ratio", "peak MB", "peak MB", "ratio"],
        (
            [
                label,
                a.seconds,
                b.seconds,
                b.seconds / a.seconds,
                a.peak_mb,
                b.peak_mb,
                b.peak_mb / a.peak_mb,
            ]
            for label, (a, b) in results.items()
        ),
    )
    if given.json:
        save(
            given.json,
            {label: [asdict(cost) for cost in costs] for label, costs in results.items()},
        )


if __name__ == "__main__":
    main()
