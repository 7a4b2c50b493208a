"""Inputs and tasks for the published ONNX models, where the audit has none that fit."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.audit import detection, sounds, tasks
from benchmarks.audit.detection import Boxes
from benchmarks.audit.program import Array, Run
from benchmarks.audit.records import REVIEWS
from benchmarks.audit.sources import GitHub
from benchmarks.audit.tasks import Samples, Task

Build = Callable[[Path], Samples]

FINGERTIPS = GitHub("sasekazu/sed-gen-web", "6dc9cdeae75f")
VAD_HOP, VAD_CONTEXT, VAD_STATE = 512, 64, (2, 1, 128)
YOLO_ANCHORS = {
    22: ((12.64, 19.39), (37.88, 51.48), (55.71, 138.31)),
    11: ((126.91, 78.23), (131.57, 214.55), (279.92, 258.87)),
}


def changed(build: Build, change: Callable[[Array], Array]) -> Build:
    """With a function applied to the first input of each sample."""

    def samples(sources: Path) -> Samples:
        given = build(sources)
        calibration = np.stack([change(values) for values in given.calibration[0]])
        fresh = [(change(first), *others) for first, *others in given.fresh]
        return replace(given, calibration=[calibration], fresh=fresh)

    return samples


def channels_first(build: Build, bgr: bool = False) -> Build:
    return changed(build, lambda image: np.moveaxis(image, -1, 0)[:: -1 if bgr else 1].copy())


def _split(inputs: Array, calibration: int, truth: Any = None) -> Samples:
    fresh = list(zip(inputs[calibration:]))
    return Samples([inputs[:calibration]], fresh, truth and truth[calibration:])


def printed(width: int, height: int, counts: tuple[int, int], channels: int = 3) -> Build:
    """Reviews in dark type on light, noisy paper, from -1 to 1. A tall page has several lines."""

    def samples(sources: Path) -> Samples:
        random, pages = np.random.default_rng(0), []
        lines = iter(line.split("\t")[0] for line in REVIEWS.read(sources).decode().splitlines())
        for _ in range(sum(counts)):
            page = Image.new("RGB", (width, height), tuple(random.integers(150, 256, 3)))
            for top in range(0, height - 40, 64):
                font = ImageFont.load_default(int(random.integers(20, 34)))
                corner, ink = (int(random.integers(20)), top + 5), tuple(random.integers(0, 90, 3))
                ImageDraw.Draw(page).text(corner, next(lines), ink, font)
            pixels = np.moveaxis(np.asarray(page), -1, 0)[:channels]
            pages.append(pixels / 127.5 - 1 + random.normal(0, 0.05, pixels.shape))
        return _split(np.array(pages, np.float32), counts[0])

    return samples


def half_upside_down(build: Build) -> Build:
    random = np.random.default_rng(0)
    return changed(build, lambda page: page[:, ::-1, ::-1].copy() if random.integers(2) else page)


def _read(run: Run, line: Array) -> list[int]:
    scores = run(line)[0]
    return [int(c) for c, _ in groupby(scores.reshape(-1, scores.shape[-1]).argmax(-1)) if c]


def _characters(found: list[int], wanted: list[int], _: Any) -> tuple[float, float]:
    blocks = SequenceMatcher(None, found, wanted, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks), max(len(found), len(wanted))


def _text_mask(answer: list[Array], reference: list[Array], _: Any) -> tuple[float, float]:
    return tasks.overlap(answer[0] > 0.3, None, reference[0])  # PaddleOCR's threshold


def packaged_files(sources: Path) -> Samples:
    """The two ends of files of many types, from the sources' wheels, as Magika pads them."""
    by_type: dict[str, list[Array]] = {}
    for wheel in map(zipfile.ZipFile, sorted(sources.glob("*.whl"))):
        for member in wheel.infolist():
            rows = by_type.setdefault(Path(member.filename).suffix, [])
            if len(rows) < 25 and 64 < member.file_size < 1 << 22:
                content, row = wheel.read(member).strip(), np.full(2048, 256, np.int32)
                start, end = list(content[:1024]), list(content[-1024:])
                row[: len(start)], row[2048 - len(end) :] = start, end
                rows.append(row)
    files = np.array([row for rows in by_type.values() for row in rows])
    return _split(np.random.default_rng(0).permutation(files), 48)


def fingertips(sources: Path) -> Samples:
    """The publisher's own pressure maps, and the strain under each."""

    def pictures(folder: str) -> Array:
        files = (FINGERTIPS.read(sources, path) for path in FINGERTIPS.paths(sources, folder))
        grey = [Image.open(io.BytesIO(file)).convert("L").resize((224, 224)) for file in files]
        return np.array(grey, np.float32)[:, None] / 255

    inputs, targets = pictures("resources/input"), pictures("resources/target")
    truth = [(target.ravel(), targets.mean()) for target in targets[1::2]]
    return Samples([inputs[::2]], list(zip(inputs[1::2])), truth)


def _listen(run: Run, sound: Array) -> Array:
    state, chances = np.zeros(VAD_STATE, np.float32), []
    for start in range(0, len(sound) - VAD_HOP - VAD_CONTEXT, VAD_HOP):
        chunk = sound[start : start + VAD_HOP + VAD_CONTEXT]
        chance, state = run(chunk, state, np.array(sounds.RATE), fed_back=[(1, 1)])
        chances.append(chance.item())
    return np.array(chances)


def voices(original: Callable[[Path], Run]) -> Build:
    """Remarks in noise. Calibration is what the float model was fed, state and all."""

    def samples(sources: Path) -> Samples:
        clips, run = sounds.utterances(None, 36, 3 * sounds.RATE, 0) / 32768, original(sources)
        calls = []

        def recording(*sample: Array, **options: Any) -> list[Array]:
            calls.append(sample)
            return run(*sample)

        for clip in clips[:6]:
            _listen(recording, clip)
        chunks, states, rates = map(np.array, zip(*calls, strict=True))
        return Samples([chunks, states, rates], list(zip(clips[6:])))

    return samples


def _decisions(answer: Array, reference: Array, _: Any) -> tuple[float, float]:
    return float(np.where(answer > 0.5, reference, 1 - reference).sum()), len(answer)


def yolo_fastest_v2(outputs: list[Array]) -> Boxes:
    decoded = []
    for cells, (side, anchors) in zip(
        np.split(outputs[0], [22**2]), YOLO_ANCHORS.items(), strict=True
    ):
        corners = np.indices((side, side))[::-1].reshape(2, -1).T
        for place, anchor in enumerate(anchors):
            box = cells[:, 4 * place : 4 * place + 4] * 2
            centre, size = (box[:, :2] - 0.5 + corners) / side, box[:, 2:] ** 2 * anchor / 352
            decoded.append(np.hstack([centre, size, cells[:, [12 + place]], cells[:, 15:]]))
    return detection.yolo_v5([np.concatenate(decoded)[None]])


def fastest_det(outputs: list[Array]) -> Boxes:
    """Its scores are moved so that its own threshold of 0.65 is the task's."""
    cells = outputs[0].reshape(85, -1).T
    centre = (np.indices((22, 22))[::-1].reshape(2, -1).T + np.tanh(cells[:, 1:3])) / 22
    scores = cells[:, 0].clip(0) ** 0.6 * cells[:, 5:].max(-1).clip(0) ** 0.4
    rows = np.hstack([centre, tasks.sigmoid(cells[:, 3:5])])
    return Boxes(rows, cells[:, 5:].argmax(-1), scores - 0.65 + detection.YOLO_THRESHOLD)


def _faces(run: Run, picture: Array) -> Boxes:
    scores, corners = (values[0] for values in run(picture))
    rows = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    return Boxes(rows, np.zeros(len(rows)), scores[:, 1]).suppressed(0.4, 0.3)


def _same_faces(answer: Boxes, reference: Boxes, _: Any) -> tuple[float, float]:
    found = answer[answer.scores > 0.7]  # the publisher's threshold
    return detection.f1(found, reference, found.overlaps(reference) >= 0.5)


def _mean_pooled(run: Run, *pair: Array) -> list[Array]:
    def embed(*text: Array) -> list[Array]:
        return [text[1] @ run(*text)[0][0]]

    return tasks.cosine(embed, *pair)


READING = Task({"characters as float reads them": _characters}, _read)
TEXT_MASK = Task({"expected IoU": _text_mask})
SPEECH = Task({"expected decisions": _decisions}, _listen)
FACES = Task({"expected F1": _same_faces}, _faces)
SIMILARITY = Task({"correlation": tasks.correlation}, _mean_pooled)
