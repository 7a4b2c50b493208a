"""Samples that come as rows: the corpus's arrays, tables and texts."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.audit.program import Array, Program
from benchmarks.audit.sounds import melody
from benchmarks.audit.sources import CORPUS, File, GitHub
from benchmarks.audit.tasks import Samples, cosine

CARS = File(GitHub("mwaskom/seaborn-data", "71e2436a092d"), "mpg.csv")  # UCI's Auto MPG
REVIEWS = File(  # UCI's Sentiment Labelled Sentences
    GitHub("wriazati/sentiment-analyzer", "ba5251cfd3ab"), "data/amazon_cells_labelled.txt"
)
CAR_COLUMNS = ("cylinders", "displacement", "horsepower", "weight", "acceleration", "model_year")
PAD, START, UNKNOWN = range(3)

Build = Callable[[Path], Samples]


def _split(rows: Array, truth: Any, calibration: int, fresh: int = 1000) -> Samples:
    order = np.random.default_rng(0).permutation(len(rows))
    chosen = order[calibration:][:fresh]
    return Samples([rows[order[:calibration]]], list(zip(rows[chosen])), [truth[i] for i in chosen])


def corpus(case: str, calibration: int = 128, fresh: int = 1000) -> Build:
    def samples(sources: Path) -> Samples:
        folder = CORPUS.folder(sources) / case
        first, second = (
            [values[:count] for key, values in np.load(folder / split).items() if key != "labels"]
            for split, count in (("calibration.npz", calibration), ("eval.npz", fresh))
        )
        return Samples(
            first, list(zip(*second, strict=True)), np.load(folder / "truth.npy")[:fresh]
        )

    return samples


def marvin(sources: Path) -> Samples:
    """Windows that hold part of the word have no label."""
    given = corpus("wakeword")(sources)
    assert given.truth is not None
    known = [
        (one, int(label == 0))
        for one, label in zip(given.fresh, given.truth, strict=True)
        if label >= 0
    ]
    return Samples(given.calibration, *zip(*known, strict=True))


def sentence_pairs(sources: Path) -> Samples:
    given = corpus("minilm", calibration=64, fresh=400)(sources)
    columns = (np.stack(column) for column in zip(*given.fresh, strict=True))
    pairs = list(zip(*(column.reshape(-1, 2, column.shape[-1]) for column in columns), strict=True))
    model = Program(CORPUS.read(sources, "minilm/model.tflite"))
    cosines, labels = np.array([cosine(model, *pair) for pair in pairs]), np.array(given.truth)[::2]
    labels = (labels - labels.mean()) / labels.std()
    return Samples(
        given.calibration, pairs, [(one, cosines.mean(), cosines.std()) for one in labels]
    )


def around_float_mean(model: File, build: Build) -> Build:
    """For a regressor without labels, whose truth is the float model's value."""

    def samples(sources: Path) -> Samples:
        given, program = build(sources), Program(model.read(sources))
        mean = np.mean([program(*sample)[0].ravel() for sample in given.fresh], 0)
        return replace(given, truth=[(None, mean)] * len(given.fresh))

    return samples


def labelled_table(table: File) -> Build:
    def samples(sources: Path) -> Samples:
        rows = np.loadtxt(io.BytesIO(table.read(sources)), np.float32, delimiter=",")
        return _split(rows[:, 1:], rows[:, 0], 200, 2000)

    return samples


def cars(sources: Path) -> Samples:
    table = [
        row for row in csv.DictReader(io.StringIO(CARS.read(sources).decode())) if row["horsepower"]
    ]
    features = np.array(
        [
            [float(row[column]) for column in CAR_COLUMNS]
            + [row["origin"] == origin for origin in ("usa", "europe", "japan")]
            for row in table
        ],
        np.float32,
    )
    mileage = np.array([float(row["mpg"]) for row in table])
    standard = (features - features.mean(0)) / features.std(0)
    return _split(standard, [(value, mileage.mean()) for value in mileage], 120)


def reviews(vocabulary: File, length: int) -> Build:
    """Word numbers as floats, which is how both text models take them."""

    def samples(sources: Path) -> Samples:
        lines = vocabulary.read(sources).decode().splitlines()
        numbers = {line.split(" ")[0]: number for number, line in enumerate(lines)}
        first, unknown = ([START], [UNKNOWN]) if "<START>" in numbers else ([], [])
        rows, labels = [], []
        for line in REVIEWS.read(sources).decode().splitlines():
            text, label = line.split("\t")
            words = re.findall(r"[a-z']+", text.lower())
            row = first + [
                n for word in words for n in ([numbers[word]] if word in numbers else unknown)
            ]
            rows.append((row + [PAD] * length)[:length])
            labels.append(int(label))
        return _split(np.array(rows, np.float32), labels, 200)

    return samples


def melodies(_: Path) -> Samples:
    rng = np.random.default_rng(0)
    sounds, rolls = zip(*(melody(rng) for _ in range(64)), strict=True)
    return _split(np.array(sounds), rolls, 20)
