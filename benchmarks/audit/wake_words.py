"""openWakeWord's chain: a spectrogram, a speech embedding, and a small model for each phrase.

Any one link is scored with the others in float, by whether the chain fires.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.audit.program import Array, Program, Run
from benchmarks.audit.sounds import utterances
from benchmarks.audit.sources import File, Wheel
from benchmarks.audit.tasks import Samples, Task, recall, rejection

MEL_FRAMES, MEL_HOP = 76, 8  # what one embedding reads, and its step of 80 ms
SHIFTS = 5  # windows that a phrase's model sees of each clip
THRESHOLD = 0.5
LINK_PHRASE = "hey jarvis"  # scores the shared links


def published(name: str) -> File:
    return File(Wheel("openwakeword", "0.5.1"), f"openwakeword/resources/models/{name}.tflite")


def _length(embeddings: int) -> int:
    return (MEL_FRAMES + MEL_HOP * (embeddings + SHIFTS - 2) + 3) * 160


def _windows(rows: Array, size: int, hop: int = 1) -> Array:
    return np.moveaxis(sliding_window_view(rows, size, 0)[::hop], -1, 1)


def spectra(run: Run, clip: Array) -> Array:
    return _windows(run(clip)[0].reshape(-1, 32) / 10 + 2, MEL_FRAMES, MEL_HOP)[..., None]


def embeddings(run: Run, windows: Array) -> Array:
    return np.stack([run(window)[0].ravel() for window in windows])


def fired(run: Run, features: Array) -> int:
    """The phrase that passes the threshold, from 1. Of several scores the first means none."""
    scores = np.stack(
        [run(one)[0].ravel() for one in _windows(features, len(features) - SHIFTS + 1)]
    )
    best = scores[:, int(scores.shape[1] > 1) :].max(0)
    return int(best.argmax()) + 1 if best.max() >= THRESHOLD else 0


def _clips(
    phrases: tuple[str, ...], size: int, said: int, others: int, seed: int
) -> tuple[Array, list[int]]:
    groups = [utterances(None, others, _length(size), seed)]
    for number, phrase in enumerate(phrases if said else (), 1):
        groups.append(utterances(phrase, said // len(phrases), _length(size), seed + 2 * number))
    return np.concatenate(groups), [label for label, group in enumerate(groups) for _ in group]


def _through(sources: Path, clips: Array, links: int) -> list[Array]:
    values = list(clips)
    for name, link in (("melspectrogram", spectra), ("embedding_model", embeddings))[:links]:
        values = list(map(partial(link, Program(published(name).read(sources))), values))
    return values


def phrase_samples(*phrases: str, size: int = 16, heard: int = 12) -> Callable[[Path], Samples]:
    """`size` embeddings go in. `heard` of the calibration clips hold a phrase."""

    def samples(sources: Path) -> Samples:
        calibration = _through(sources, _clips(phrases, size, heard, 40, seed=0)[0], 2)
        clips, labels = _clips(phrases, size, 180, 80, seed=1)
        windows = np.concatenate([_windows(features, size) for features in calibration])
        order = np.random.default_rng(0).permutation(len(windows))
        return Samples([windows[order]], list(zip(_through(sources, clips, 2))), labels)

    return samples


def link_samples(link: int) -> Callable[[Path], Samples]:
    """For the spectrogram (0) or the embedding (1). A sample carries the float links after it."""

    def samples(sources: Path) -> Samples:
        calibration = np.array(_through(sources, _clips((LINK_PHRASE,), 16, 12, 40, 0)[0], link))
        if link:
            calibration = np.random.default_rng(0).permutation(np.concatenate(calibration))[:200]
        clips, labels = _clips((LINK_PHRASE,), 16, 140, 30, seed=1)
        return Samples(
            [calibration],
            [(one, np.array(str(sources))) for one in _through(sources, clips, link)],
            labels,
        )

    return samples


@cache
def _float_link(sources: str, name: str) -> Program:
    return Program(published(name).read(Path(sources)))


def _from_embedding(run: Run, windows: Array, sources: Array) -> int:
    return fired(_float_link(str(sources), "hey_jarvis_v0.1"), embeddings(run, windows))


def _from_spectrogram(run: Run, clip: Array, sources: Array) -> int:
    return _from_embedding(
        _float_link(str(sources), "embedding_model"), spectra(run, clip), sources
    )


_MEASURES = {"phrases heard": recall, "other speech ignored": rejection}
PHRASE = Task(_MEASURES, fired)
EMBEDDING = Task(_MEASURES, _from_embedding)
SPECTROGRAM = Task(_MEASURES, _from_spectrogram)
