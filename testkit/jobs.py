"""Runs whole jobs on models built in code, and judges the files without the engine's help."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quant.api.recipe import parse_recipe
from quant.api.report import Report
from quant.api.requests import Compare, Quantize
from quant.backends.litert.reader import read
from quant.backends.litert.writer import serialize
from quant.backends.registry import BACKENDS
from quant.engine import handle
from quant.ir.graph import Model
from quant.passes.canonicalize import canonicalize
from quant.passes.legalize import Legalizer
from quant.passes.recognize import recognize
from quant.plan.precision import requested_precisions

EFFORT = "fast"
KERNELS = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def normal_data(model, count=9, seed=0):
    """Samples for each input of the first signature. Of nine, none is held out and clipped."""
    random, entry = np.random.default_rng(seed), model.entries()[0]
    return {
        name: random.normal(size=(count, *tensor.shape)).astype(np.float32)
        for name, tensor in zip(entry.input_names, entry.subgraph.inputs, strict=True)
    }


def run(content, data, kernels=KERNELS[0], signature=None):
    """Each output's real values on all samples, in one flat array, from one interpreter."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    runner = interpreter.get_signature_runner(signature or min(interpreter.get_signature_list()))
    inputs, outputs = runner.get_input_details(), runner.get_output_details()
    results = {name: [] for name in outputs}
    for row in zip(*(data[name] for name in inputs), strict=True):
        fed = {
            name: _stored(values, inputs[name]) for name, values in zip(inputs, row, strict=True)
        }
        for name, values in runner(**fed).items():
            scale, zero = outputs[name]["quantization"]
            results[name].append((values.astype(float).ravel() - zero) * (scale or 1))
        interpreter.reset_all_variables()
    return {name: np.concatenate(rows) for name, rows in results.items()}


def _stored(values, details):
    scale, zero = details["quantization"]
    if not scale:
        return np.asarray(values, details["dtype"])
    limits = np.iinfo(details["dtype"])
    return np.clip(np.rint(values / scale) + zero, limits.min, limits.max).astype(details["dtype"])


def sqnr_db(expected, found):
    """The worst output's."""
    ratios = [
        (np.sum(values**2) + 1e-30) / (np.sum((values - found[name]) ** 2) + 1e-50)
        for name, values in expected.items()
    ]
    return 10 * np.log10(min(ratios))


@dataclass
class Result:
    source: bytes
    content: bytes
    data: dict
    report: Report
    model: Model

    def sqnr_db(self, data=None, signature=None):
        """On the worse of XNNPACK and the builtin kernels."""
        data = data or self.data
        expected = run(self.source, data, KERNELS[1], signature)
        return min(sqnr_db(expected, run(self.content, data, k, signature)) for k in KERNELS)

    def ops(self, kind):
        return [op for op in self.model.ops() if op.label == kind]

    @property
    def float_ops(self):
        """The types of the ops that touch floats, other than conversions."""
        touching = (
            op for op in self.model.ops() if any(t.is_float for t in op.operands + op.outputs)
        )
        return {op.label for op in touching} - {"QUANTIZE", "DEQUANTIZE"}

    @property
    def findings(self):
        return {finding.code: finding for finding in self.report.findings}


def compare(folder):
    """The files that `convert` left, or others of their names."""
    paths = {"model": "source.tflite", "quantized": "result.tflite", "data": "data.npz"}
    request = Compare(**{field: str(folder / name) for field, name in paths.items()})
    return handle(request, lambda stage, fraction: None)


def convert(folder, model, data=None, *, calibrate=True, cache=None, **recipe):
    """Quantize at effort fast, unless the recipe says otherwise."""
    source = model if isinstance(model, bytes) else serialize(model)
    data = data or normal_data(read(source))
    (folder / "source.tflite").write_bytes(source)
    np.savez(folder / "data.npz", **data)
    request = Quantize(
        model=str(folder / "source.tflite"),
        output=str(folder / "result.tflite"),
        data=str(folder / "data.npz") if calibrate else None,
        recipe=parse_recipe({"effort": EFFORT} | recipe),
        cache_dir=cache and str(cache),
        threads=1,
    )
    report = handle(request, lambda stage, fraction: None)
    content = (folder / "result.tflite").read_bytes()
    return Result(source, content, data, report, read(content))


def legalized(model, recipe):
    """The float model as the planner gets it, after every pass."""
    backend = BACKENDS[recipe.target]
    legalizer = Legalizer(recognize(canonicalize(model, recipe)[0], recipe), recipe, backend)
    asked = requested_precisions(legalizer.model, recipe, backend)
    return legalizer.legalized({op.layer: precision for op, precision in asked.items()})
