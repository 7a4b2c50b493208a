"""The examples in the OpenAPI document, by schema. A test holds them to their schemas."""

from __future__ import annotations

from typing import Any

_MODEL_ID = "model_0657d1c2a41f3b9c04e1a7b2d6"
_DATASET_ID = "dataset_0657d1c2a4b80e51f7c39a0d44"
_SHA256 = "9f2b6c1de0a84f7391c5b2e8d6a04c7f13e59b80a2d4c6f8e1b3a5c7d9f0e2a4"
_RECIPE = {"scheme": "w8a8", "io": "int8", "weights": {"num_bits": 8, "per_axis": True}}
_TIME = "2027-01-02T09:30:00.250000Z"

_PORT = {"name": "x", "tensor": "x", "signature": "serving_default", "type": "float32"}
_INPUTS = [_PORT | {"shape": [1, 12, 12, 3]}]
_OUTPUTS = [_PORT | {"name": "logits", "tensor": "logits", "shape": [1, 5]}]
_ARRAYS = [{"name": "x", "type": "float32", "shape": [200, 12, 12, 3]}]
_UPLOAD = {"sha256": _SHA256, "created_at": _TIME, "status": "succeeded", "error": None}

_MODEL = _UPLOAD | {
    "id": _MODEL_ID,
    "name": "model.tflite",
    "bytes": 88_412,
    "format": "tflite",
    "inputs": _INPUTS,
    "outputs": _OUTPUTS,
    "summary": {
        "format": "tflite",
        "bytes": 88_412,
        "inputs": _INPUTS,
        "outputs": _OUTPUTS,
        "signatures": ["serving_default"],
        "ops": {"CONV_2D": 2, "MEAN": 1, "FULLY_CONNECTED": 1},
        "parameters": 21_509,
        "fake_quants": 0,
        "quantized": False,
        "findings": [],
    },
}
_DATASET = _UPLOAD | {
    "id": _DATASET_ID,
    "name": "data.npz",
    "bytes": 345_856,
    "arrays": _ARRAYS,
    "summary": {"format": "npz", "samples": 200, "arrays": _ARRAYS},
}
_JOB = {
    "id": "job_0657d1c2a5e9127ab3d80c6f15",
    "name": "first try",
    "rerun_of": None,
    "status": "succeeded",
    "progress": {"stage": "done", "fraction": 1.0},
    "error": None,
    "verdict": "ok",
    "degraded": False,
    "loss": 0.1,
    "sqnr_db": 38.2,
    "worst_sqnr_db": 38.2,
    "checked_on": {"source": "held_out", "samples": 40},
    "agreement": 1.0,
    "bytes": 25_960,
    "source_bytes": 88_412,
    "latency_ms": 0.04,
    "format": "tflite",
    "sha256": _SHA256[::-1],
    "model_id": _MODEL_ID,
    "model_name": "model.tflite",
    "model_sha256": _SHA256,
    "dataset_id": _DATASET_ID,
    "dataset_name": "data.npz",
    "eval_dataset_id": None,
    "eval_dataset_name": None,
    "recipe": _RECIPE,
    "attempts": 1,
    "webhook": None,
    "created_at": _TIME,
    "started_at": "2027-01-02T09:30:00.260000Z",
    "finished_at": "2027-01-02T09:30:00.410000Z",
}
_TENSOR = {"name": "logits", "kind": "activation", "shape": [1, 5], "min": -4.1, "max": 6.3}

EXAMPLES: dict[str, Any] = {
    "Model": _MODEL,
    "Dataset": _DATASET,
    "Job": _JOB,
    "Page_Model_": {"items": [_MODEL], "next": None},
    "Page_Dataset_": {"items": [_DATASET], "next": None},
    "Page_Job_": {"items": [_JOB], "next": _JOB["id"]},
    "StatisticsPage": {"items": [_TENSOR], "next": "1", "total": 9},
    "Recipe": _RECIPE,
    "JobRequest": {"model_id": _MODEL_ID, "dataset_id": _DATASET_ID, "recipe": _RECIPE},
    "JobChange": {"name": "first try"},
    "SignIn": {"key": "fb_..."},
    "Session": {"keys_required": True, "signed_in": True, "project": "default"},
    "Summary": {
        "jobs": {"queued": 0, "running": 0, "succeeded": 1, "failed": 0, "cancelled": 0},
        "verdicts": {"ok": 1, "goal_missed": 0, "degraded": 0},
        "degraded": 0,
        "models": 1,
        "datasets": 1,
        "upload_bytes": 434_268,
        "source_bytes": 88_412,
        "result_bytes": 25_960,
        "bytes_saved": 62_452,
        "mean_queue_seconds": 0.01,
        "mean_run_seconds": 0.15,
        "max_run_seconds": 0.15,
    },
    "ServiceLimits": {
        "max_upload_bytes": 8 << 30,
        "max_recipe_bytes": 1 << 20,
        "max_queued_jobs": 10_000,
        "rate_limit": "60000/minute",
        "retention_days": None,
    },
    "WebhookSecret": {"secret": "whsec_..."},
    "Health": {"status": "ok"},
}
