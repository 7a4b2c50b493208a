"""Jobs on small language models, scored through LiteRT's public interface."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from quant.api.recipe import parse_recipe
from quant.api.requests import Quantize
from quant.backends.litert.writer import serialize
from quant.pipeline import quantize
from testkit.language_models import token_rows

BLOCKS = {"scheme": "dynamic", "weights": {"num_bits": 4, "block_size": 32, "narrow_range": False}}


def job(folder, model, data=None, threads=1, **recipe):
    """The report and the result. The model is a graph or a path, and the data ids or a path."""
    if not isinstance(source := model, type(folder)):
        (source := folder / "source.tflite").write_bytes(serialize(model))
    if isinstance(data, np.ndarray):
        np.save(folder / "rows.npy", data)
        data = folder / "rows.npy"
    request = Quantize(
        model=str(source),
        output=str(folder / "result"),
        data=data and str(data),
        recipe=parse_recipe(recipe),
        threads=threads,
    )
    return quantize(request, lambda *_: None), (folder / "result").read_bytes()


def logits(content, rows):
    """Of a model with a cache, each token is decoded."""
    interpreter = Interpreter(model_content=content)
    if "decode" not in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner()
        return np.concatenate([runner(tokens=row[None])["logits"] for row in rows])
    runner, found = interpreter.get_signature_runner("decode"), []
    for row in rows:
        feed = {n: np.zeros(d["shape"], d["dtype"]) for n, d in runner.get_input_details().items()}
        for place, token in enumerate(row):
            feed |= {"tokens": np.int32([[token]]), "input_pos": np.int32([place])}
            if "mask" in feed:
                feed["mask"][..., : place + 1], feed["mask"][..., place + 1 :] = 0, -1e9
            feed |= runner(**feed)
            found.append(feed.pop("logits"))
    return np.reshape(found, (*rows.shape, -1))


def divergence(model, content):
    """The mean KL of a file from its source, on rows that no job has seen."""
    rows = token_rows(12, seed=99)
    p, q = (
        x - np.logaddexp.reduce(x, axis=2, keepdims=True)
        for x in (logits(serialize(model), rows), logits(content, rows))
    )
    return float((np.exp(p) * (p - q)).sum(axis=2).mean())


def codes(report):
    return {finding.code for finding in report.findings}
