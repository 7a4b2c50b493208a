"""A program's inputs and outputs: where the graph is cut, and the sizes that go in."""

from __future__ import annotations

import difflib
from dataclasses import replace

import tensorflow as tf

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.importers.tf.graphs import (
    Program,
    ancestors,
    attribute,
    output_types,
    rewrite,
    split,
)
from quant.importers.tf.guard import refuse_outside_ops
from quant.ir.inputs import input_keys


def cut(program: Program, recipe: Recipe) -> None:
    """Apply the recipe's `inputs` and `outputs`, and make every input a placeholder."""
    if recipe.outputs:
        program.outputs = {n: _find(program, program.outputs, n, "outputs") for n in recipe.outputs}
    named = {name: _find(program, program.inputs, name, "inputs") for name in recipe.inputs}
    places = {split(tensor) for tensor in named.values()}
    others = {name: t for name, t in program.inputs.items() if split(t) not in places}
    program.inputs = named | others

    fed = {}
    for name, tensor in program.inputs.items():
        if program.nodes[split(tensor)[0]].op != "Placeholder":
            known = _given_shape(recipe, name, tensor)
            shape = tf.TensorShape(known) if known else _inferred_shape(program, tensor)
            fed[split(tensor)] = program.inputs[name] = program.add(
                f"{split(tensor)[0]}/fed", "Placeholder", dtype=program.type_of(tensor), shape=shape
            )
    for node in program.nodes.values() if fed else ():
        node.input[:] = [t if t[0] == "^" else fed.get(split(t), t) for t in node.input]
    program.outputs = {name: fed.get(split(t), t) for name, t in program.outputs.items()}

    if recipe.inputs or recipe.outputs:
        needed = {node.name for node in ancestors(program.nodes, program.outputs.values())}
        program.inputs = {n: t for n, t in program.inputs.items() if split(t)[0] in needed}
        if not any(name in program.values for name in needed):  # no update can matter then
            program.prune(keep_order=True)


def size_inputs(program: Program, recipe: Recipe) -> None:
    for name, tensor in program.inputs.items():
        node = program.nodes[split(tensor)[0]]
        dtype = program.type_of(tensor)
        if not (dtype.is_numeric or dtype.is_bool):
            raise InputError(
                "unsupported_model",
                f"Input {name} of {program.key} has the type {dtype.name}, which cannot be "
                "quantized. Choose a `signature` that takes numbers, or cut the graph after its "
                "decoding with `inputs`.",
            )
        declared = tf.TensorShape(attribute(node, "shape").shape)
        shape = input_shape(recipe, name, program.labels.get(name, tensor), declared)
        rewrite(node, "Placeholder", dtype=dtype, shape=shape)


def input_shape(
    recipe: Recipe, name: str, tensor: str, declared: tf.TensorShape, batched_rank: int = 2
) -> tf.TensorShape:
    """The shape from `input_shapes`, or else the declared one with an open batch size set to 1.

    Below `batched_rank` there is no batch axis: outside Keras, one open axis may be a signal.
    """
    given = _given_shape(recipe, name, tensor)
    if given is not None and not declared.is_compatible_with(given):
        raise InputError(
            "bad_recipe",
            f"Recipe field input_shapes: input {name} has the shape {_shown(declared)}, and "
            f"{list(given)} does not fit it. Only sizes of -1 can be set.",
            "input_shapes",
        )
    if given is not None:
        return tf.TensorShape(given)
    if declared.rank is None:
        raise InputError(
            "bad_recipe",
            f"The model does not tell the shape of input {name}. Set it in `input_shapes`.",
            "input_shapes",
        )
    sizes = declared.as_list()
    return tf.TensorShape(
        [1, *sizes[1:]] if len(sizes) >= batched_rank and sizes[0] is None else sizes
    )


def _shown(shape: tf.TensorShape) -> list[int]:
    return [-1 if size is None else size for size in shape]


def _given_shape(recipe: Recipe, name: str, tensor: str) -> tuple[int, ...] | None:
    names = input_keys(name, tensor)
    return next((recipe.input_shapes[key] for key in names if key in recipe.input_shapes), None)


def _inferred_shape(program: Program, tensor: str) -> tf.TensorShape:
    upstream = replace(program, inputs={}, outputs={tensor: tensor}, effects=[])
    upstream.prune()
    try:  # shape inference may evaluate constant nodes
        refuse_outside_ops(upstream.all_nodes())
    except InputError:
        return tf.TensorShape(None)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(upstream.graph_def(), name="")
        return graph.get_tensor_by_name("{}:{}".format(*split(tensor))).shape


def _find(program: Program, ends: dict[str, str], name: str, field: str) -> str:
    """The tensor for a name of the signature, or for `node` or `node:1`."""
    node, _, index = name.partition(":")
    if name in ends:
        return ends[name]
    count = len(output_types(program.nodes[node])) if node in program.nodes else 0
    if (index or "0") in map(str, range(count)):
        return name
    nearest = difflib.get_close_matches(name, [*ends, *program.nodes], 1)
    raise InputError(
        "bad_recipe",
        f"Recipe field {field}: the graph has no tensor {name}. "
        + "".join(f"Did you mean '{word}'? " for word in nearest)
        + f"Its own {field} are: {', '.join(list(ends)[:20])}.",
        field,
    )
