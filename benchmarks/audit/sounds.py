"""Speech from espeak-ng in many voices, noise, and notes: all drawn from a seed."""

from __future__ import annotations

import io
import subprocess
import wave
from functools import cache

import numpy as np
from scipy.signal import lfilter, resample_poly

from benchmarks.audit.program import Array

RATE = 16000
ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029", "en-us-nyc")
VOICES = ("m1", "m2", "m3", "m4", "m5", "m6", "m7", "f1", "f2", "f3", "f4", "f5", "klatt")
SUBJECTS = ("a lexicon", "hey there", "my cross", "the harvest", "your timer", "a jar of this")
PREDICATES = ("is on the table", "came late", "will not help", "looks better now", "was sold")
NOTE_RATE, NOTE_HOP, NOTE_FRAMES, NOTE_SAMPLES = 22050, 256, 172, 43844  # Basic Pitch's
LOWEST_KEY = 21  # MIDI's number of a piano's first key


def spoken(text: str, rng: np.random.Generator) -> Array:
    """At unit power, without the silence around it."""
    voice = f"{rng.choice(ACCENTS)}+{rng.choice(VOICES)}"
    speed, pitch = rng.integers(130, 190), rng.integers(25, 75)
    command = ["espeak-ng", "--stdout", "-z", f"-v{voice}", f"-s{speed}", f"-p{pitch}", text]
    stream = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    with wave.open(io.BytesIO(stream)) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(len(stream)), np.int16)
    return _unit(resample_poly(np.trim_zeros(samples).astype(np.float32), RATE, rate))


def remark(rng: np.random.Generator) -> str:
    return f"{rng.choice(SUBJECTS)} {rng.choice(PREDICATES)}"


def noise(length: int, rng: np.random.Generator) -> Array:
    """Between hiss and rumble, swelling slowly, at unit power."""
    colored = lfilter([1], [1, -rng.uniform(0, 0.98)], rng.normal(size=length))
    swell = 1 + 0.5 * np.sin(np.arange(length) / RATE * rng.uniform(1, 8))
    return _unit(colored * swell)


def ending_in(speech: Array, length: int, pause: int = 0) -> Array:
    return np.pad(speech, (length, pause))[-length:]


def gain(rng: np.random.Generator, low_db: float, high_db: float) -> float:
    return float(10 ** (rng.uniform(low_db, high_db) / 20))


def _unit(sound: Array) -> Array:
    return np.asarray(sound / sound.std(), np.float32)


@cache
def utterances(phrase: str | None, count: int, length: int, seed: int) -> Array:
    """A phrase or other remarks, 5 to 30 dB over noise, in the range of 16-bit audio."""
    rng, clips = np.random.default_rng(seed), []
    for _ in range(count):
        speech = ending_in(spoken(phrase or remark(rng), rng), length, pause=RATE * 2 // 5)
        clips.append((speech + noise(length, rng) * gain(rng, -30, -5)) * gain(rng, 55, 70))
    return np.array(clips, np.float32)


def melody(rng: np.random.Generator) -> tuple[Array, Array]:
    """Plucked notes, some at once, and which key sounds in each frame."""
    sound, roll = rng.normal(size=NOTE_SAMPLES) * 0.002, np.zeros((NOTE_FRAMES, 88), bool)
    for _ in range(rng.integers(4, 9)):
        key, start, frames = rng.integers(20, 64), rng.integers(0, 140), rng.integers(20, 60)
        seconds = np.arange(min(frames * NOTE_HOP, NOTE_SAMPLES - start * NOTE_HOP)) / NOTE_RATE
        hertz, orders = 440 * 2 ** ((key + LOWEST_KEY - 69) / 12), np.arange(1, 7)[:, None]
        partials = np.sin(2 * np.pi * hertz * orders * seconds) / orders ** rng.uniform(1, 2.5)
        note = partials.sum(0) * np.exp(-seconds * rng.uniform(1, 4)) * gain(rng, -26, -14)
        sound[start * NOTE_HOP :][: len(note)] += note
        roll[start : start + frames, key] = True
    return sound[:, None].astype(np.float32), roll
