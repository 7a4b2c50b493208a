"""DTLN's noise and echo suppressors, run frame by frame with their state fed back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.audit.program import Array, Program, Run
from benchmarks.audit.sounds import RATE, ending_in, gain, noise, remark, spoken
from benchmarks.audit.sources import File, GitHub
from benchmarks.audit.tasks import Samples, Task

DTLN = GitHub("breizhn/DTLN", "1de1f15a8b5b")
MASKER = File(DTLN, "pretrained_model/model_1.tflite")
REFINER = File(DTLN, "pretrained_model/model_2.tflite")
ECHO_MASKER = File(
    GitHub("breizhn/DTLN-aec", "9d24e128b4f4"), "pretrained_models/dtln_aec_128_1.tflite"
)
FRAME, HOP, CLIP = 512, 128, 2 * RATE
STATE, STATE_SHAPE = 1, (2, 128, 2)  # its place among both the inputs and the outputs
CALIBRATION_CLIPS, FRESH_CLIPS, CALIBRATION_STRIDE = 16, 40, 8


def streamed(run: Run, *streams: Array) -> Array:
    state, results = np.zeros(STATE_SHAPE, np.float32), []
    for first, *others in zip(*streams, strict=True):
        result, state = run(first, state, *others, fed_back=[(STATE, STATE)])
        results.append(result.ravel())
    return np.array(results)


def _frames(sound: Array) -> Array:
    return sliding_window_view(sound, FRAME)[::HOP]


def _joined(frames: Array) -> Array:
    sound = np.zeros(CLIP, np.float32)
    for index, frame in enumerate(frames):
        sound[index * HOP :][:FRAME] += frame
    return sound


def _masked(run: Run, *sounds: Array) -> Array:
    spectra = [np.fft.rfft(_frames(sound)) for sound in sounds]
    return np.fft.irfft(spectra[0] * streamed(run, *map(np.abs, spectra)))


def mask(run: Run, *sounds: Array) -> Array:
    return _joined(_masked(run, *sounds))


def refine(run: Run, frames: Array) -> Array:
    return _joined(streamed(run, frames))


def _disturbance(sound: Array, speech: Array) -> float:
    """The part of a sound's power that is not the speech, at whatever volume."""
    return float(1 - (sound @ speech) ** 2 / max((sound @ sound) * (speech @ speech), 1e-20))


def removed(answer: Array, _: Any, truth: tuple[Array, Array]) -> tuple[float, float]:
    speech, microphone = truth
    before = _disturbance(microphone, speech)
    return before - _disturbance(answer, speech), before


def likeness(answer: Array, reference: Array, _: Any) -> tuple[float, float]:
    """For the echo masker, whose sound is only the input of a second stage."""
    return 1 - _disturbance(answer, reference), 1


def _speech(rng: np.random.Generator) -> Array:
    return ending_in(spoken(f"{remark(rng)}, {remark(rng)}", rng)[: CLIP - RATE // 4], CLIP)


def _scene(rng: np.random.Generator, echo: bool) -> tuple[Array, list[Array]]:
    """The near speech; then the microphone and, with an echo, what the loudspeaker played."""
    speech, level = _speech(rng), gain(rng, -34, -22)
    if not echo:
        return speech, [(speech + noise(CLIP, rng) * gain(rng, -10, 3)) * level]
    played = _speech(rng)
    room = rng.normal(size=800) * np.exp(-np.arange(800) / rng.uniform(50, 200))
    heard = np.convolve(played, np.pad(room / np.linalg.norm(room), (160, 0)))[:CLIP]
    microphone = speech + heard * gain(rng, -6, 3) + noise(CLIP, rng) * 0.02
    return speech, [(microphone * level).astype(np.float32), played * level]


def samples(model: File) -> Callable[[Path], Samples]:
    """Calibration is what the float model was fed, state and all, while it ran other clips."""

    def build(sources: Path) -> Samples:
        rng, program = np.random.default_rng(0), Program(model.read(sources))
        scenes = [_scene(rng, model is ECHO_MASKER) for _ in range(CALIBRATION_CLIPS + FRESH_CLIPS)]
        inputs = [sounds for _, sounds in scenes]
        if model is REFINER:
            masker = Program(MASKER.read(sources))
            inputs = [[_masked(masker, *sounds)] for sounds in inputs]
        calls: list[Sequence[Array]] = []

        def recording(*sample: Array, **options: Any) -> list[Array]:
            calls.append(sample)
            return program(*sample, **options)

        for sample in inputs[:CALIBRATION_CLIPS]:
            (refine if model is REFINER else mask)(recording, *sample)
        calibration = [
            np.array([values.reshape(end["shape"][1:]) for values in column], np.float32)
            for end, column in zip(
                program.inputs, zip(*calls[::CALIBRATION_STRIDE], strict=True), strict=True
            )
        ]
        truth = [(speech, sounds[0]) for speech, sounds in scenes[CALIBRATION_CLIPS:]]
        return Samples(calibration, inputs[CALIBRATION_CLIPS:], truth)

    return build


MASK = Task({"disturbance removed": removed}, mask)
ECHO = Task({"power shared with float": likeness}, mask)
REFINE = Task({"disturbance removed": removed}, refine)
