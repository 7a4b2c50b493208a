"""Exports a timm model's published weights: `python export.py NAME EXPORTER FILE`.

It needs torch, timm and onnxscript, and nothing of this project.
"""

from __future__ import annotations

import sys

import timm
import torch


def export(name: str, exporter: str, file: str) -> None:
    model = timm.create_model(name, pretrained=True).eval()
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, 224, 224),),
        file,
        input_names=["image"],
        output_names=["logits"],
        dynamo=exporter == "dynamo",
        external_data=False,
    )


if __name__ == "__main__":
    export(*sys.argv[1:])
