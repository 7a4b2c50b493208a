"""The published float models, each with its samples and its task."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from benchmarks.audit import detection, pictures, records, streams, tasks, transcripts, wake_words
from benchmarks.audit.pictures import fed
from benchmarks.audit.program import Array
from benchmarks.audit.sources import CORPUS, File, GitHub, Wheel, mediapipe
from benchmarks.audit.tasks import Samples, Task, expected_decision, keypoint_similarity

SIGNED = (-1, 1)
# COCO's k is 0.05 for the points of a face, and about 0.15 over a body. A hand lies between.
FACE_FALLOFF, HAND_FALLOFF, BODY_FALLOFF = 0.05, 0.1, 0.15
METRIC_HAND_FALLOFF = 0.2  # a photo says less of a hand in metres than in pixels
VOC_PERSON = 15
NOTE_THRESHOLD, ONSET_THRESHOLD = 0.3, 0.5  # Basic Pitch's defaults

GESTURES = GitHub("Kazuhito00/hand-gesture-recognition-using-mediapipe", "19311a68b16b")
AGE_AND_GENDER = GitHub("shubham0204/Age-Gender_Estimation_TF-Android", "48365bc1a541")
CHORES = GitHub("nicholasnge/Chemical-X", "b6d74313d1fb")
SENTIMENT = GitHub(
    "afzaalsatti/TwittifyIt-Sentiment-Analysis-of-tweets-using-tensorflow-lite-", "4241f70c6d80"
)
ASSETS = "app/src/main/assets"


@dataclass(frozen=True)
class Entry:
    kind: str
    model: File
    samples: Callable[[Path], Samples]
    task: Task


def _corpus(case: str) -> File:
    return File(CORPUS, f"{case}/model.tflite")


def _classifier(case: str, kind: str = "classes", **counts: int) -> Entry:
    return Entry(kind, _corpus(case), records.corpus(case, **counts), ACCURACY)


def _gestures(name: str) -> Entry:
    folder = f"model/{name}_classifier"
    table = records.labelled_table(File(GESTURES, f"{folder}/{name}.csv"))
    return Entry("classes", File(GESTURES, f"{folder}/{name}_classifier.tflite"), table, ACCURACY)


def _wake_word(name: str, *phrases: str, **options: int) -> Entry:
    samples = wake_words.phrase_samples(*phrases, **options)
    return Entry("wake word", wake_words.published(f"{name}_v0.1"), samples, wake_words.PHRASE)


def _regressor(model: File, samples: Callable[[Path], Samples]) -> Entry:
    return Entry("regression", model, records.around_float_mean(model, samples), VARIANCE)


def _mask(model: File, size: tuple[int, int], found: Callable[[Array], Array], **how: Any) -> Entry:
    samples = pictures.with_masks_of(fed(pictures.people, size, **how), size)
    task = Task({"person IoU": tasks.overlap}, lambda run, picture: found(run(picture)[0][0]))
    return Entry("mask", model, samples, task)


def _over_half(scores: Array) -> Array:
    return scores[..., 0] > 0.5


def _body_mask(answer: list[Array], reference: list[Array], _: Any) -> tuple[float, float]:
    return tasks.overlap(answer[2] > 0, None, tasks.sigmoid(reference[2]))


def _notes(answer: list[Array], _: Any, roll: Array) -> tuple[float, float]:
    return tasks.overlap(answer[1][0] > NOTE_THRESHOLD, None, roll)


def _onsets(answer: list[Array], reference: list[Array], _: Any) -> tuple[float, float]:
    likely = np.where(reference[0] > ONSET_THRESHOLD / 2, reference[0], 0)
    return tasks.overlap(answer[0] > ONSET_THRESHOLD, None, likely)


ACCURACY = Task({"accuracy": tasks.accuracy})
EXPECTED_ACCURACY = Task({"expected accuracy": tasks.expected_accuracy})
VARIANCE = Task({"R²": tasks.explained_variance})

# These were at hand while the engine's measures were chosen.
DEVELOPMENT = {
    "yolov5n": Entry(
        "YOLO",
        File(GitHub("pine-book/MyYolov5", "06671475079c"), "yolov5n-fp16.tflite"),
        fed(pictures.scenes, 640, counts=(24, 96)),
        detection.labelled(detection.yolo_v5),
    ),
    "face_short_range": Entry(
        "detector",
        mediapipe("face_detection/face_detection_short_range"),
        fed(pictures.around_faces, 128, SIGNED),
        detection.blaze(128, (16, 2), (8, 6)),
    ),
    "face_full_range": Entry(
        "detector",
        mediapipe("face_detection/face_detection_full_range_sparse"),
        fed(pictures.people, 192, SIGNED),
        detection.blaze(192, (48, 1)),
    ),
    "palm": Entry(
        "detector",
        mediapipe("palm_detection/palm_detection_lite"),
        fed(pictures.hands_in_scenes, 192, counts=(48, 160)),
        detection.blaze(192, (24, 2), (12, 6)),
    ),
    "selfie": _mask(mediapipe("selfie_segmentation/selfie_segmentation"), (256, 256), _over_half),
    "selfie_landscape": _mask(
        mediapipe("selfie_segmentation/selfie_segmentation_landscape"), (256, 144), _over_half
    ),
    "face_mesh": Entry(
        "landmarks",
        pictures.FACE_MESH,
        fed(pictures.faces, 192),
        Task(
            {
                "OKS": keypoint_similarity(0, 3, FACE_FALLOFF),
                "presence": expected_decision(1, logit=True),
            }
        ),
    ),
    "hand_landmarks": Entry(
        "landmarks",
        mediapipe("hand_landmark/hand_landmark_lite"),
        fed(pictures.hands, 224),
        Task(
            {
                "OKS": keypoint_similarity(0, 3, HAND_FALLOFF),
                "presence": expected_decision(1),
                "handedness": expected_decision(2),
                "OKS in metres": keypoint_similarity(3, 3, METRIC_HAND_FALLOFF),
            }
        ),
    ),
    "pose_landmarks": Entry(
        "landmarks",
        mediapipe("pose_landmark/pose_landmark_full"),
        fed(pictures.bodies, 256, counts=(32, 100)),
        Task(
            {
                "OKS": keypoint_similarity(0, 5, BODY_FALLOFF, count=33),
                "presence": expected_decision(1),
                "expected IoU": _body_mask,
                "OKS in metres": keypoint_similarity(4, 3, BODY_FALLOFF, count=33),
            }
        ),
    ),
    "alexa": _wake_word("alexa", "alexa"),
    "hey_jarvis": _wake_word("hey_jarvis", "hey jarvis"),
    "weather": _wake_word("weather", "what's the weather", size=22, heard=0),
    "marvin": Entry(
        "wake word",
        _corpus("wakeword"),
        records.marvin,
        Task(
            {"phrases heard": tasks.recall, "other speech ignored": tasks.rejection},
            lambda run, window: int(run(window)[0].argmax() == 0),
        ),
    ),
    "dtln_mask": Entry("stream", streams.MASKER, streams.samples(streams.MASKER), streams.MASK),
    "dtln_echo": Entry(
        "stream", streams.ECHO_MASKER, streams.samples(streams.ECHO_MASKER), streams.ECHO
    ),
    "keywords": _classifier("kws", "speech"),
    "whisper_encoder": Entry("speech", transcripts.ENCODER, transcripts.samples, transcripts.TASK),
    "spectrogram": Entry(
        "speech",
        wake_words.published("melspectrogram"),
        wake_words.link_samples(0),
        wake_words.SPECTROGRAM,
    ),
    "speech_embedding": Entry(
        "embedding",
        wake_words.published("embedding_model"),
        wake_words.link_samples(1),
        wake_words.EMBEDDING,
    ),
    "minilm": Entry(
        "embedding",
        _corpus("minilm"),
        records.sentence_pairs,
        Task({"correlation": tasks.correlation}, tasks.cosine),
    ),
    "chores_lstm": Entry(
        "text",
        File(CHORES, f"{ASSETS}/text_classification.tflite"),
        records.reviews(File(CHORES, f"{ASSETS}/text_classification_vocab.txt"), 16),
        Task(EXPECTED_ACCURACY.measures, lambda run, words: [softmax(run(words)[0])]),
    ),
    "fuel": Entry(
        "regression",
        File(GitHub("iamkishansharma/MLAppTwo", "dcd12ae8beea"), f"{ASSETS}/automobile.tflite"),
        records.cars,
        VARIANCE,
    ),
    "hand_recrop": _regressor(mediapipe("holistic_landmark/hand_recrop"), fed(pictures.hands, 256)),
    "resnet8": _classifier("resnet8", fresh=2000),
    "mobilenet_v3": _classifier("mobilenet_v3_small", calibration=64, fresh=600),
    "hand_signs": _gestures("keypoint"),
    "gender": Entry(
        "classes",
        File(AGE_AND_GENDER, f"{ASSETS}/model_lite_gender_nonq.tflite"),
        fed(pictures.faces, 128),
        EXPECTED_ACCURACY,
    ),
}

# These were first quantized once the measures were settled.
HELD_BACK = {
    "yolo_fastest": Entry(
        "YOLO",
        File(
            GitHub("shihtzu-717/Yolo-Fastest_tflite", "7daeba86b566"),
            "coco_model/yolo-fastest-float32.tflite",
        ),
        fed(pictures.scenes, 416, counts=(32, 160)),
        detection.labelled(detection.yolo_fastest),
    ),
    "pose_detector": Entry(
        "detector",
        mediapipe("pose_detection/pose_detection"),
        fed(pictures.bodies, 224, SIGNED, counts=(40, 160)),
        detection.blaze(224, (28, 2), (14, 2), (7, 6)),
    ),
    "deeplab": _mask(
        File(
            GitHub("terryky/tflite_gles_app", "bfc2015a6d12"),
            "gl2segmentation/deeplab_model/deeplabv3_257_mv_gpu.tflite",
        ),
        (257, 257),
        lambda logits: logits.argmax(-1) == VOC_PERSON,
        between=SIGNED,
        counts=(32, 131),
    ),
    "iris": Entry(
        "landmarks",
        mediapipe("iris_landmark/iris_landmark"),
        fed(pictures.eyes, 64),
        Task(
            {
                "OKS of the eye": keypoint_similarity(0, 3, 2 * FACE_FALLOFF),
                "OKS of the iris": keypoint_similarity(1, 3, 6 * FACE_FALLOFF),
            }
        ),
    ),
    "hey_rhasspy": _wake_word("hey_rhasspy", "hey rasspy"),
    "dtln_refine": Entry(
        "stream", streams.REFINER, streams.samples(streams.REFINER), streams.REFINE
    ),
    "basic_pitch": Entry(
        "music",
        File(Wheel("basic-pitch", "0.4.0"), "basic_pitch/saved_models/icassp_2022/nmp.tflite"),
        records.melodies,
        Task({"note IoU": _notes, "expected onset IoU": _onsets}),
    ),
    "sentiment": Entry(
        "text",
        File(SENTIMENT, f"{ASSETS}/text_classification.tflite"),
        records.reviews(File(SENTIMENT, f"{ASSETS}/vocab.txt"), 256),
        ACCURACY,
    ),
    "age": _regressor(
        File(AGE_AND_GENDER, f"{ASSETS}/model_lite_age_nonq.tflite"), fed(pictures.faces, 200)
    ),
    "finger_gestures": _gestures("point_history"),
}

CATALOGUE = DEVELOPMENT | HELD_BACK
