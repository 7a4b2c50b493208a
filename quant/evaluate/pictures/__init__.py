"""Pictures of the samples that a file changed most, the source's answer beside its own."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from quant.api.recipe import Recipe
from quant.api.report import Picture
from quant.data.workload import Subset
from quant.evaluate.measure import Measurement
from quant.evaluate.pictures.canvas import photo_of
from quant.evaluate.pictures.painters import painter_for
from quant.evaluate.reference import Reference
from quant.ir.graph import Model
from quant.ops.roles import is_streaming

SHOWN_SAMPLES = 4


def worst_pictures(
    reference: Reference, path: Path, quantized: Model, measured: Measurement, recipe: Recipe
) -> list[Picture]:
    """Of the output that loses most, among detections, masks and images."""
    entries = {entry.key: entry for entry in reference.model.entries()}
    is_bgr = bool(recipe.preprocess and recipe.preprocess.channel_order == "bgr")
    figures = [(figure, output) for output in measured.outputs for figure in output.binding]
    for figure, output in sorted(figures, key=lambda pair: -pair[0].loss):
        # A step of a stream cannot be run again alone.
        if reference.tasks[output.entry].states or is_streaming(quantized):
            continue
        if paint := painter_for(figure.metric, entries[output.entry].subgraph):
            worst = np.argsort(-figure.errors, kind="stable")[:SHOWN_SAMPLES]
            indices = [
                int(output.samples.indices[place]) for place in worst if figure.errors[place]
            ]
            samples = Subset(output.samples.samples, indices)
            pictures = []
            for index, (inputs, *sides) in zip(
                indices, reference.side_by_side(path, quantized, output.entry, samples), strict=True
            ):
                if panels := paint(photo_of(inputs, is_bgr), *sides):
                    pictures.append(
                        Picture(
                            output=output.name, sample=index, source=panels[0], quantized=panels[1]
                        )
                    )
            return pictures
    return []
