"""Transformers for Ethos-U85: the task, Vela's cycles, and how much stays 8 by 8 bits.

    python -m benchmarks.npu WORK --corpus CORPUS --classifier NAME=FILE ...
    python -m benchmarks.npu WORK --case dinov2_small
    python -m benchmarks.npu WORK --whisper AUDIT

A classifier is a float .tflite of an ImageNet model with an input of [1, 224, 224, 3]. Add :half to
its file if it takes pixels from -1 to 1. AUDIT is the work folder of benchmarks.audit.
"""

from __future__ import annotations

import argparse
import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import fewbits
from benchmarks.audit import transcripts
from benchmarks.audit.program import Program
from benchmarks.audit.subject import Subject
from benchmarks.cases import prepare, prepared_cases, score
from benchmarks.tables import print_table
from quant.api.recipe import Scheme, TargetName
from quant.backends.litert.reader import read_file
from quant.ops.roles import multiplications

TARGET: TargetName = "ethos-u85"
CALIBRATION, EVALUATION = 64, 300
HEADER = [
    "model",
    "scheme",
    "verdict",
    "dB",
    "float",
    "task",
    "CPU ops",
    "cycles of w8a16's",
    "8x8",
]

# A file's SQNR, and the task's figure for the float model and for the file.
Scorer = Callable[[Path], tuple[float | None, float | None, float | None]]


def narrow_share(path: Path) -> float:
    ops = list(read_file(path).ops())
    narrow = [op for op in ops if op.outputs and op.output.dtype == "int8"]
    return sum(map(multiplications, narrow)) / sum(map(multiplications, ops))


def wide_cycles(model: Path, data: Path, folder: Path) -> float:
    """They depend only on the ops, so one sample will do."""
    with np.load(data) as arrays:
        first = {key: values[:1] for key, values in arrays.items()}
    report = fewbits.quantize(
        model, first, output=folder / "wide.tflite", target=TARGET, scheme="w8a16"
    ).report
    return report.target.estimates["cycles"]


def rows(
    name: str, model: Path, data: Path, scorer: Scorer, schemes: list[Scheme]
) -> list[list[object]]:
    found: list[list[object]] = []
    with tempfile.TemporaryDirectory() as scratch:
        wide, output = wide_cycles(model, data, Path(scratch)), Path(scratch, "result.tflite")
        for scheme in schemes:
            report = fewbits.quantize(
                model, data, output=output, target=TARGET, scheme=scheme
            ).report
            fit = [len(report.target.cpu_ops), report.target.estimates["cycles"] / wide]
            found.append(
                [name, scheme, report.verdict, *scorer(output), *fit, narrow_share(output)]
            )
            print(*found[-1], flush=True)
    return found


def case_score(folder: Path, file: Path) -> tuple[float, float | None, float | None]:
    found = score(folder, file)
    return found.sqnr_db, found.float_metric, found.metric


def word_error_rates(subject: Subject, file: Path) -> tuple[None, float, float]:
    """Against the text that was read aloud, as far as the decoder's few tokens reach."""
    sources = subject.work / "sources"
    clips, source = transcripts.samples(sources).fresh, Program(subject.model.read_bytes())
    said = [_words(text) for text in transcripts.texts(sources)[transcripts.CALIBRATION_CLIPS :]]

    def rate(encoder: Program) -> float:
        heard = [_words(transcripts.text_of(sources, encoder(mel)[0])) for mel, *_ in clips]
        return sum(map(_edits, said, heard)) / sum(map(len, said))

    return None, rate(source), rate(Program(file.read_bytes(), like=source))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())


def _edits(said: list[str], heard: list[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(heard) + 1))
    for place, word in enumerate(said, 1):
        above, row = row, [place]
        for column, other in enumerate(heard):
            row.append(min(above[column + 1] + 1, row[-1] + 1, above[column] + (word != other)))
    return row[-1]


def add_classifier(given: str, corpus: Path, work: Path) -> str:
    name, file = given.split("=", 1)
    about = json.loads((corpus / "mobilenet_v2" / "case.json").read_text())
    if file.endswith(":half"):
        about["preprocessing"] |= {"mean": 0.5, "std": 0.5}
    model = Path(file.removesuffix(":half"))
    about["inputs"][0]["name"] = read_file(model).subgraphs[0].inputs[0].name
    about["data"] |= {"calibration": CALIBRATION, "eval": EVALUATION}
    about |= {"name": name, "float_metric": {"name": about["float_metric"]["name"]}}
    return prepare(about, model, corpus, work).name


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure transformers for an NPU.")
    parser.add_argument("work", type=Path)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--classifier", nargs="+", default=[], metavar="NAME=FILE")
    parser.add_argument("--case", nargs="+", default=[], help="cases that are already prepared")
    parser.add_argument("--whisper", type=Path, metavar="AUDIT")
    parser.add_argument("--scheme", nargs="+", default=["auto"])
    options = parser.parse_args()
    names = options.case + [
        add_classifier(c, options.corpus, options.work) for c in options.classifier
    ]
    table = []
    for case in prepared_cases(options.work, names) if names else ():
        scorer = partial(case_score, case.folder)
        table += rows(case.name, case.model, case.calibration, scorer, options.scheme)
    if options.whisper:
        subject = Subject(options.whisper, "whisper_encoder")
        subject.prepare()
        rates = partial(word_error_rates, subject)
        table += rows(subject.name, subject.model, subject.calibration, rates, options.scheme)
    print_table(f"For {TARGET}", HEADER, table)


if __name__ == "__main__":
    main()
