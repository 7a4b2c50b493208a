"""From an ONNX file to a float graph with trained grids."""

from __future__ import annotations

import difflib
from pathlib import Path

import numpy as np
import onnx
from msgspec import structs

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.importers.onnx.activations import recognize_activations
from quant.importers.onnx.builder import Builder
from quant.importers.onnx.files import OnnxFile, open_model
from quant.importers.onnx.folding import fold_into_filters, lone_norms_as_filters, share_constants
from quant.importers.onnx.grids import attach_grids, clamp_before_rounding
from quant.importers.onnx.guards import simplify_softmax_guards
from quant.importers.onnx.node import Shared, Value
from quant.importers.onnx.order import needed_nodes
from quant.importers.onnx.reference import OnnxRuntime
from quant.importers.onnx.sizes import fitted_shape, sized_inputs
from quant.importers.onnx.tensors import PACKED_TYPES, STORED_TYPES
from quant.importers.onnx.walk import Unknown, Walk
from quant.importers.signatures import check_signature
from quant.ir.edit import prune, rooted_at
from quant.ir.graph import Model, Signature, Source, Subgraph, Tensor
from quant.ir.inputs import DEFAULT_SIGNATURE
from quant.ops.chain import identity
from quant.passes.layout.ends import make_ends_channels_last
from quant.passes.layout.transposes import cancel_transposes

OLDEST_OPSET = 11  # older models are upgraded to it by ONNX's own converter


def load_onnx(path: Path, recipe: Recipe, data: Path | None = None) -> Source:
    """`data` is looked at only if an input has an open size that the recipe does not give."""
    return import_file(open_model(path), recipe, data)


def recipe_like(path: Path, recipe: Recipe, made: Model) -> Recipe:
    """The recipe, with the model's open sizes as a file that was made from it has them."""
    entry = made.entries()[0]
    shapes = {
        name: t.shape for name, t in zip(entry.input_names, entry.subgraph.inputs, strict=True)
    }
    sized: dict[str, tuple[int, ...]] = {}
    for value, in_place in zip(
        fed_inputs(open_model(path).model.graph), shapes.values(), strict=False
    ):
        sized |= fitted_shape(value, shapes.get(value.name, in_place))
    return (
        recipe
        if recipe.inputs
        else structs.replace(recipe, input_shapes=sized | recipe.input_shapes)
    )


def import_file(file: OnnxFile, recipe: Recipe, data: Path | None = None) -> Source:
    check_signature(recipe, [DEFAULT_SIGNATURE])
    cut = _cut(file.model, recipe) if recipe.inputs or recipe.outputs else None
    proto = _upgraded(cut or file.model)
    given = fed_inputs(proto.graph)
    shared = Shared(file)
    model = _converted(proto, sized_inputs(given, recipe, data), shared)
    source = Source(model, "onnx", 0, findings=shared.findings + _widened_ends(proto.graph))
    source.original = OnnxRuntime(file, given, cut)
    for subgraph in model.subgraphs:
        recognize_activations(subgraph)
        simplify_softmax_guards(subgraph)
        clamp_before_rounding(subgraph)
    share_constants(model)
    attach_grids(source, shared.codes, recipe)
    if recipe.layout == "channels-last":
        make_ends_channels_last(source)
    for subgraph in model.subgraphs:
        cancel_transposes(subgraph, always=True)
    fold_into_filters(model)
    for subgraph in model.subgraphs:
        lone_norms_as_filters(subgraph)
    source.tflite_bytes = file.stored_bytes
    return source


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs too."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {
        "" if opset.domain == "ai.onnx" else opset.domain: opset.version
        for opset in model.opset_import
    }


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    version, newest = _opsets(model).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    try:
        if version > newest:
            raise RuntimeError(f"the installed onnx package knows none after {newest}")
        if version < 9 and any(node.op_type == "Scan" for node in model.graph.node):
            raise RuntimeError("upgrading its Scan would change the shapes of its inputs")
        if version < OLDEST_OPSET:
            return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise InputError(
            "unsupported_model",
            f"The model has opset {version}, which cannot be read ({str(error)[-200:].strip()}). "
            f"Export it with an opset from {OLDEST_OPSET} to {newest}.",
        ) from None
    return model


def _cut(model: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    typed = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graph = typed.graph
    known = [value.name for value in (*graph.input, *graph.value_info, *graph.output)]
    for field, names in (("inputs", recipe.inputs), ("outputs", recipe.outputs)):
        for name in (name for name in names if name not in known):
            near = "".join(
                f" Did you mean '{n}'?" for n in difflib.get_close_matches(name, known, 1)
            )
            raise InputError(
                "bad_recipe",
                f"Recipe field {field}: the model has no tensor '{name}' of a known type.{near}",
                field,
            )
    own = [value.name for value in fed_inputs(graph) if value.name not in recipe.inputs]
    outputs = recipe.outputs or [value.name for value in graph.output]
    cut = onnx.utils.Extractor(typed).extract_model([*recipe.inputs, *own], list(outputs))
    read = needed_nodes(cut.graph.node, outputs)[1]
    for value in [value for value in cut.graph.input if value.name not in read]:
        cut.graph.input.remove(value)
    return cut


def _converted(proto: onnx.ModelProto, inputs: list[Tensor], shared: Shared) -> Model:
    main = Subgraph(inputs, [], [], DEFAULT_SIGNATURE)
    g = Builder([main])
    values: dict[str, Value] = {tensor.name: tensor for tensor in inputs}
    for tensor in inputs:
        if not tensor.size:
            values[tensor.name] = Tensor.constant(tensor.name, np.zeros(tensor.shape), tensor.dtype)
    try:
        results = Walk(shared, g, _opsets(proto), values).run(proto.graph)
    except Unknown:
        results = []
    shared.refusals.raise_any()
    names = [value.name for value in proto.graph.output]
    if not results:
        raise InputError(
            "bad_model", "The model is damaged: nothing computes its outputs. Export it again."
        )
    main.ops = g.ops
    for name, result in zip(names, results, strict=True):
        if not isinstance(result, Tensor) or result.dtype not in STORED_TYPES:
            kind = result.dtype if isinstance(result, Tensor) else "a sequence"
            raise InputError(
                "unsupported_model",
                f"Output '{name}' is {kind}, which a .tflite file cannot give. Export the model "
                "with tensors of numbers as its outputs, or name others in the recipe's `outputs`.",
            )
        main.outputs.append(Tensor(name, result.shape, result.dtype))
        main.ops += identity(result, main.outputs[-1])
    prune(main)
    model = rooted_at(Model(g.subgraphs), 0)
    for tensor in model.tensors():
        if tensor.dtype in PACKED_TYPES:
            raise InputError(
                "unsupported_model",
                f"'{tensor.name}' is {tensor.dtype}, and is read by other than a DequantizeLinear "
                "with the scale that made it. Export it as int8.",
            )
        if tensor.name in names and tensor not in (*inputs, *main.outputs):
            tensor.name += "/inner"
    positions = [{t.name: place for place, t in enumerate(ends)} for ends in (inputs, main.outputs)]
    model.signatures = [Signature(DEFAULT_SIGNATURE, 0, *positions)]
    return model


def _widened_ends(graph: onnx.GraphProto) -> list[Finding]:
    others = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
    return [
        Finding(
            code="end_read_as_float32",
            severity="warning",
            tensor=value.name,
            message=f"{value.name} is {onnx.TensorProto.DataType.Name(type).lower()} in the "
            "source, and was read as float32.",
            remedy="The recipe's `io` sets the result's types.",
        )
        for value in (*fed_inputs(graph), *graph.output)
        if (type := value.type.tensor_type.elem_type) in others
    ]
