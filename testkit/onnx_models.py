"""Builds small ONNX models, and runs them on onnxruntime and as the importer reads them."""

import numpy as np
import onnx
import onnxruntime

from quant.api.recipe import parse_recipe
from quant.api.requests import Quantize
from quant.backends.litert.reader import read
from quant.backends.litert.runtime import running
from quant.engine import handle
from quant.importers import load
from testkit.jobs import Result


class Net:
    """`net.Conv(x, weights, pads=...)` adds a node. Arrays and numbers become initializers."""

    def __init__(self, seed=0, opset=21):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.graph = onnx.GraphProto(name="net")
        self.feeds = {}

    def normal(self, *shape, scale=1.0):
        return (self.random.normal(size=shape) * scale).astype(np.float32)

    def input(self, *shape, name="x", values=None):
        """A size that is a string is open."""
        sizes = [2 if isinstance(size, str) else size for size in shape]
        self.feeds[name] = self.normal(*sizes) if values is None else np.asarray(values)
        code = onnx.helper.np_dtype_to_tensor_dtype(self.feeds[name].dtype)
        sides = shape or self.feeds[name].shape
        self.graph.input.append(onnx.helper.make_tensor_value_info(name, code, sides))
        return name

    def constant(self, values):
        name = f"constant{len(self.graph.initializer)}"
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
            results = [f"{kind.lower()}{len(self.graph.node)}_{i}" for i in range(outputs)]
            self.graph.node.append(onnx.helper.make_node(kind, names, results, **attributes))
            return results if outputs > 1 else results[0]

        return add

    def conv(self, x, before, after, size=3, group=1, **attributes):
        weights = self.normal(
            after, before // group, size, size, scale=(before / group) ** -0.5 / size
        )
        attributes = {"pads": [size // 2] * 4, "group": group} | attributes
        return self.Conv(x, weights, self.normal(after, scale=0.1), **attributes)

    def save(self, folder, *outputs, **options):
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        opsets = [
            onnx.helper.make_opsetid("", self.opset),
            onnx.helper.make_opsetid("com.microsoft", 1),
        ]
        model = onnx.helper.make_model(self.graph, opset_imports=opsets, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx", **options)
        return folder / "model.onnx"

    def samples(self, count=9):
        return {name: self.normal(count, *values.shape) for name, values in self.feeds.items()}


def expected(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def imported(path, **recipe):
    return load(path, parse_recipe(recipe))


def results(model, feeds):
    with running(model, 0) as runner:
        return runner.run([np.asarray(feeds[name]) for name in model.entries()[0].input_names])


def checked(folder, net, *outputs, **recipe):
    """The imported model, once it is seen to give what onnxruntime does."""
    path = net.save(folder, *outputs)
    model = imported(path, **recipe).model
    for found, wanted in zip(results(model, net.feeds), expected(path, net.feeds), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5, strict=True)
    return model


def kinds(model):
    return [op.kind for op in model.ops()]


def quantize(path, data=None, **recipe):
    folder = path.parent
    if data:
        np.savez(folder / "data.npz", **data)
    request = Quantize(
        model=str(path),
        output=str(folder / "result.tflite"),
        data=str(folder / "data.npz") if data else None,
        recipe=parse_recipe({"effort": "fast"} | recipe),
        threads=1,
    )
    report = handle(request, lambda stage, fraction: None)
    content = (folder / "result.tflite").read_bytes()
    return Result(b"", content, data, report, read(content))
