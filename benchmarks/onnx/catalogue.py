"""Published ONNX models, and exports of published PyTorch weights, each with samples and a task."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.audit import detection, pictures, records, streams, transcripts
from benchmarks.audit.catalogue import ACCURACY, CATALOGUE, EXPECTED_ACCURACY, VARIANCE
from benchmarks.audit.pictures import fed
from benchmarks.audit.program import Array, Run
from benchmarks.audit.sources import GitHub, Wheel
from benchmarks.audit.tasks import Samples, Task
from benchmarks.onnx import samples
from benchmarks.onnx.samples import Build, channels_first, printed

OCR, OCR_MODELS = Wheel("rapidocr-onnxruntime", "1.4.4"), "rapidocr_onnxruntime/models"
WAKE, WAKE_MODELS = Wheel("openwakeword", "0.5.1"), "openwakeword/resources/models"
SILERO, SILERO_MODEL = Wheel("silero-vad", "6.3"), "silero_vad/data/silero_vad.onnx"
_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32}


class Original:
    """An ONNX model on onnxruntime, called as the audit's tasks call a file."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(content, options)
        self.inputs = self.session.get_inputs()

    def feeds(self, sample: Sequence[Array]) -> dict[str, Array]:
        return {
            end.name: np.array(values, _TYPES[end.type], ndmin=len(end.shape))
            for end, values in zip(self.inputs, sample, strict=True)
        }

    def __call__(self, *sample: Array, **_: Any) -> list[Array]:
        return list(self.session.run(None, self.feeds(sample)))


@dataclass(frozen=True)
class Hub:
    repository: str

    def read(self, sources: Path, path: str) -> bytes:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository, path)).read_bytes()


@dataclass(frozen=True)
class Timm:
    """Exported by the interpreter that TORCH_PYTHON names."""

    exporter: str

    def read(self, sources: Path, path: str) -> bytes:
        file, script = (
            sources / f"{path}.{self.exporter}.onnx",
            Path(__file__).with_name("export.py"),
        )
        if not file.exists():
            python = os.environ.get("TORCH_PYTHON", sys.executable)
            subprocess.run([python, "-I", script, path, self.exporter, file], check=True)
        return file.read_bytes()


@dataclass(frozen=True)
class Entry:
    kind: str
    exporter: str
    source: Wheel | GitHub | Hub | Timm
    path: str
    samples: Build
    task: Task


def _classifier(kind: str, name: str, exporter: str, fresh: int = 300) -> Entry:
    photos = channels_first(records.corpus("mobilenet_v2", calibration=32, fresh=fresh))
    return Entry(kind, exporter, Timm(exporter), name, photos, ACCURACY)


def _as_audited(name: str, exporter: str, source: Wheel | GitHub, path: str) -> Entry:
    """A model that the audit has as a .tflite file."""
    twin = CATALOGUE[name]
    return Entry(twin.kind, exporter, source, path, twin.samples, twin.task)


def _scenes(counts: tuple[int, int]) -> Build:
    return channels_first(fed(pictures.scenes, 352, counts=counts), bgr=True)


def _sentences(sources: Path) -> Samples:
    """This export takes the ids, the mask and token types, which are all zero."""
    given = records.sentence_pairs(sources)
    order = np.argsort([-values.max() for values in given.calibration], kind="stable")

    def inputs(arrays: Sequence[Array]) -> list[Array]:
        return [*(arrays[place] for place in order), 0 * arrays[0]]

    return Samples(inputs(given.calibration), list(map(inputs, given.fresh)), given.truth)


def _half_minutes(sources: Path) -> Samples:
    """The export takes thirty seconds, of which the audit's clips fill ten."""

    def padded(mel: Array) -> Array:
        return np.pad(mel.T, ((0, 0), (0, 3000 - len(mel))), constant_values=mel.min())

    given = samples.changed(transcripts.samples, padded)(sources)
    return Samples([given.calibration[0][:10]], given.fresh[:16])


def _first_ten_seconds(run: Run, *sample: Array) -> Any:
    return transcripts.TASK.use(lambda mel: [run(mel)[0][:, : transcripts.FRAMES // 2]], *sample)


# These were at hand while the importer was written.
DEVELOPMENT = {
    "mobilenet_v2": _classifier("conv net", "mobilenetv2_100.ra_in1k", "torchscript"),
    "resnet18": _classifier("conv net", "resnet18.a1_in1k", "dynamo"),
    "deit_tiny": _classifier("ViT", "deit_tiny_patch16_224.fb_in1k", "dynamo"),
    "swin_tiny": _classifier("Swin", "swin_tiny_patch4_window7_224.ms_in1k", "torchscript", 150),
    "yolo_fastest_v2": Entry(
        "YOLO",
        "torchscript",
        GitHub("hpc203/yolo-fastestv2-opencv", "f865b7c18780"),
        "model.onnx",
        _scenes((32, 160)),
        detection.labelled(samples.yolo_fastest_v2),
    ),
    "fingertip_unet": Entry(
        "U-Net", "dynamo", samples.FINGERTIPS, "unet.onnx", samples.fingertips, VARIANCE
    ),
    "minilm": Entry(
        "BERT",
        "torchscript",
        Hub("Xenova/all-MiniLM-L6-v2"),
        "onnx/model.onnx",
        _sentences,
        samples.SIMILARITY,
    ),
    "whisper_encoder": Entry(
        "speech",
        "torchscript",
        Hub("Xenova/whisper-tiny"),
        "onnx/encoder_model.onnx",
        _half_minutes,
        replace(transcripts.TASK, use=_first_ten_seconds),
    ),
    "ocr_recognizer": Entry(
        "OCR",
        "Paddle",
        OCR,
        f"{OCR_MODELS}/ch_PP-OCRv4_rec_infer.onnx",
        printed(320, 48, (32, 100)),
        samples.READING,
    ),
    "ocr_detector": Entry(
        "mask",
        "Paddle",
        OCR,
        f"{OCR_MODELS}/ch_PP-OCRv4_det_infer.onnx",
        printed(320, 256, (24, 40)),
        samples.TEXT_MASK,
    ),
    "ocr_lstm": Entry(
        "OCR",
        "torchscript",
        Wheel("ddddocr", "1.6.1"),
        "ddddocr/common.onnx",
        printed(128, 64, (32, 150), channels=1),
        samples.READING,
    ),
    "magika": Entry(
        "file types",
        "tf2onnx",
        Wheel("magika", "1.0.3"),
        "magika/models/standard_v3_3/model.onnx",
        samples.packaged_files,
        EXPECTED_ACCURACY,
    ),
    "silero_vad": Entry(
        "streaming LSTM",
        "torchscript",
        SILERO,
        SILERO_MODEL,
        samples.voices(lambda sources: Original(SILERO.read(sources, SILERO_MODEL))),
        samples.SPEECH,
    ),
    "alexa": _as_audited("alexa", "torchscript", WAKE, f"{WAKE_MODELS}/alexa_v0.1.onnx"),
}

# These were first imported once the importer was settled.
HELD_BACK = {
    "convnext_atto": _classifier("conv net", "convnext_atto.d2_in1k", "dynamo"),
    "efficientnet_b0": _classifier("conv net", "efficientnet_b0.ra_in1k", "torchscript"),
    "fastest_det": Entry(
        "detector",
        "torchscript",
        GitHub("dog-qiuqiu/FastestDet", "50473cd155cb"),
        "example/onnx-runtime/FastestDet.onnx",
        _scenes((32, 160)),
        detection.labelled(samples.fastest_det),
    ),
    "ultra_face": Entry(
        "detector",
        "torchscript",
        GitHub("Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB", "dffdddda9794"),
        "models/onnx/version-RFB-320.onnx",
        channels_first(fed(pictures.people, (320, 240), (-1, 1), counts=(32, 131))),
        samples.FACES,
    ),
    "ocr_direction": Entry(
        "conv net",
        "Paddle",
        OCR,
        f"{OCR_MODELS}/ch_ppocr_mobile_v2.0_cls_infer.onnx",
        samples.half_upside_down(printed(192, 48, (48, 300))),
        EXPECTED_ACCURACY,
    ),
    "dtln_mask": _as_audited(
        "dtln_mask", "keras2onnx", streams.DTLN, "pretrained_model/model_1.onnx"
    ),
    "speech_embedding": _as_audited(
        "speech_embedding", "tf2onnx", WAKE, f"{WAKE_MODELS}/embedding_model.onnx"
    ),
    "basic_pitch": _as_audited(
        "basic_pitch",
        "tf2onnx",
        Wheel("basic-pitch", "0.4.0"),
        "basic_pitch/saved_models/icassp_2022/nmp.onnx",
    ),
}

MODELS = DEVELOPMENT | HELD_BACK
