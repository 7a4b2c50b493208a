"""SavedModels and frozen graphs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from quant.backends.litert.runtime import Session
from quant.backends.litert.writer import serialize
from testkit.fake_quant import fake_quant, write_frozen_graph
from tests.quant.importers.sources import (
    assert_gives,
    float_ops,
    imported,
    kinds,
    normal,
    quantize,
    refusal,
    run,
)

v1 = tf.compat.v1
X = tf.TensorSpec([None, 4], name="x")
WEIGHTS = normal(4, 64)


def saved(folder, module=None, spec=X, **functions):
    signatures = {
        key: tf.function(function, autograph=False).get_concrete_function(spec)
        for key, function in functions.items()
    }
    tf.saved_model.save(module or tf.Module(), str(folder / "model"), signatures)
    return folder / "model"


def module_with(**values):
    module = tf.Module()
    for name, value in values.items():
        setattr(module, name, tf.Variable(value))
    return module


def frozen(folder, graph):
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return folder / "model.pb"


@pytest.mark.parametrize("packing", ["zip", "gztar", "tar"])
@pytest.mark.parametrize("nested", [False, True])
def test_archives(tmp_path, packing, nested):
    module = module_with(w=WEIGHTS)
    folder = saved(tmp_path, module, serving_default=lambda x: {"y": x @ module.w})
    root = {"root_dir": tmp_path, "base_dir": "model"} if nested else {"root_dir": folder}
    source = imported(Path(shutil.make_archive(tmp_path / "packed", packing, **root)))
    assert source.format == "saved_model"
    assert source.model.subgraphs[0].inputs[0].name == "serving_default_x:0"
    assert_gives(source, [normal(1, 4)], [normal(1, 4) @ WEIGHTS])


def test_signatures_share_weights_and_order_their_outputs(tmp_path):
    module = module_with(w=WEIGHTS)

    def looped(x):
        body = lambda i, y: (i + 1, tf.tanh(y @ module.w)[:, :4])  # noqa: E731
        return {"y": tf.while_loop(lambda i, y: i < 3, body, (0, x))[1]}

    def many(x):
        return [x @ module.w + index for index in range(12)]

    path = saved(tmp_path, module, looped=looped, serving_default=many)
    source, x = imported(path), normal(1, 4)
    first, second = source.model.entries()
    assert (first.key, second.key) == ("serving_default", "looped")
    assert first.output_names == [f"output_{index}" for index in range(12)]
    assert_gives(source, [x], [y.numpy() for y in many(x)])
    np.testing.assert_allclose(run(source, x, index=1)[0], looped(x)["y"], atol=1e-5)
    assert len({t.weight for t in source.model.tensors() if t.size == WEIGHTS.size}) == 1
    assert [entry.key for entry in imported(path, signature="looped").model.entries()] == ["looped"]
    assert refusal(path, signature="loop").field == "signature"
    assert_gives(
        imported(path, signature="serving_default", outputs=["output_3"]), [x], [x @ WEIGHTS + 3]
    )


def test_state_is_shared_between_signatures(tmp_path):
    module = module_with(total=np.ones((1, 4), np.float32), calls=0, gain=2.0)

    def add(x):
        before = module.total + 0
        module.total.assign_add(x * module.gain)
        module.calls.assign_add(1)
        return {"before": before, "after": module.total + 0, "calls": module.calls + 0}

    def restart(x):
        module.total.assign(x)
        return {"x": x}

    source = imported(
        saved(tmp_path, module, tf.TensorSpec([1, 4], name="x"), add=add, restart=restart)
    )
    interpreter = Interpreter(model_content=serialize(source.model))
    for key, x in zip(["add", "add", "restart", "add"], normal(4, 1, 4), strict=True):
        found = interpreter.get_signature_runner(key)(x=x)
        for name, expected in {"add": add, "restart": restart}[key](tf.constant(x)).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_a_streaming_model_keeps_its_trained_grids(tmp_path):
    module = module_with(last=np.zeros((1, 4), np.float32))
    rounded = fake_quant("Vars", -2, 3, 4, False)

    def step(x):
        y = rounded(rounded(x) + 0.37 * rounded(module.last))
        module.last.assign(y)
        return y

    report, path = quantize(saved(tmp_path, module, serving_default=step))
    assert {node.status for node in report.fake_quants} == {"kept"}
    session = Session(path)
    for x in normal(5, 1, 4):
        np.testing.assert_allclose(session.run([x])[0], step(x), atol=1e-5)


@pytest.mark.parametrize("construct", ["loop", "branch"])
def test_grids_inside_loops_and_branches(tmp_path, construct):
    module = module_with(w=WEIGHTS[:, :4] / 2, low=-2.0, high=2.7)
    on_weights = fake_quant("Args", -1, 1, 5, True)

    def rounded(x):
        return tf.quantization.fake_quant_with_min_max_vars(x, module.low, module.high, 4)

    @tf.function(autograph=False)
    def layer(x):
        return rounded(rounded(x) @ on_weights(module.w))

    def network(x):
        if construct == "branch":
            return tf.cond(rounded(x)[0, 0] > 0, lambda: layer(x), lambda: rounded(x))
        return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, layer(y)), (0, x))[1]

    report, path = quantize(saved(tmp_path, module, serving_default=network))
    assert {(node.num_bits, node.status) for node in report.fake_quants} == {
        (4, "kept"),
        (5, "kept"),
    }
    assert "FULLY_CONNECTED" not in float_ops(path)
    for x in normal(6, 1, 4):
        np.testing.assert_allclose(Session(path).run([x])[0], network(x), atol=1e-5)


def test_state_that_changes_in_part_is_refused_not_frozen(tmp_path):
    module = module_with(rows=np.zeros((3, 4), np.float32))

    def step(x):
        module.rows.scatter_nd_add([[1]], x[:1])
        return x + module.rows

    assert "ResourceScatterNdAdd" in refusal(saved(tmp_path, module, serving_default=step)).message


@pytest.mark.parametrize("resource", [False, True])
def test_a_saved_model_of_tensorflow_1(tmp_path, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        parts = v1.fixed_size_partitioner(2)
        weights = v1.get_variable("w", [4, 3], partitioner=parts, use_resource=resource)
        y = x @ tf.convert_to_tensor(weights) * v1.placeholder_with_default(2.0, [])
        session.run(v1.global_variables_initializer())
        expected = session.run(y, {x: normal(1, 4)})
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"in": x}, {"out": y})
    assert_gives(imported(tmp_path / "model"), [normal(1, 4)], [expected])
    shutil.rmtree(tmp_path / "model" / "variables")
    assert "`variables` folder" in refusal(tmp_path / "model").message


def test_branches_of_tensorflow_1(tmp_path):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [None, 4], name="x")
            training = v1.placeholder_with_default(False, [])
            tf.identity(tf.cond(training, lambda: x * 0, lambda: x * 2), name="y")
    finally:
        v1.enable_control_flow_v2()
    assert_gives(
        imported(frozen(tmp_path, graph), outputs=["y"]), [normal(1, 4)], [2 * normal(1, 4)]
    )


def test_a_frozen_graph_is_cut_at_inputs_and_outputs(tmp_path):
    with tf.Graph().as_default() as graph:
        raw = tf.io.read_file(v1.placeholder(tf.string, [], name="path"), name="read")
        x = tf.reshape(tf.io.decode_raw(raw, tf.float32), [-1, 4], name="decoded")
        tf.nn.softmax(tf.nn.relu(tf.matmul(x, WEIGHTS, name="dense"), name="hidden"), name="scores")
    path, x = frozen(tmp_path, graph), normal(1, 4)
    assert "Node read has the op ReadFile" in refusal(path).message
    assert refusal(path, inputs=["decoded"]).field == "input_shapes"
    assert "Did you mean 'hidden'?" in refusal(path, outputs=["hiden"]).message
    source = imported(
        path, inputs=["decoded"], outputs=["hidden", "dense:0"], input_shapes={"decoded": [1, 4]}
    )
    assert source.model.entries()[0].output_names == ["hidden", "dense:0"]
    assert_gives(source, [x], [np.maximum(x @ WEIGHTS, 0), x @ WEIGHTS])


def test_a_cut_learns_its_shape_from_the_graph(tmp_path):
    path = write_frozen_graph(
        tmp_path / "model.pb", lambda x: tf.abs(tf.matmul(x, WEIGHTS, name="dense")), [None, 4]
    )
    assert_gives(imported(path, inputs=["dense"]), [normal(1, 64)], [np.abs(normal(1, 64))])


DETECTOR = {
    **{"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2},
    **{"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5, "use_regular_nms": False},
    **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
}


@pytest.mark.parametrize("version", [1, 2])
def test_a_detector_keeps_its_post_process(tmp_path, version):
    name, anchors = "TFLite_Detection_PostProcess", np.abs(normal(6, 4))
    if version == 1:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [1, 6, 4], name="x")
            operands = [x.op.name, tf.sigmoid(x[..., :3]).op.name, tf.constant(anchors).op.name]
        definition = graph.as_graph_def()
        node = definition.node.add(name=name, op=name, input=operands)
        node.attr["_output_types"].list.type.extend([1] * 4)
        for key, value in DETECTOR.items():
            setattr(node.attr[key], type(value).__name__[0], value)
        path = tmp_path / "model.pb"
        path.write_bytes(definition.SerializeToString())
    else:
        fields = (
            f'attr {{ key: "{k}" value {{ {type(v).__name__[0]}: {v} }} }}'
            for k, v in DETECTOR.items()
        )

        @tf.function(experimental_implements=f'name: "{name}" {" ".join(fields)}', autograph=False)
        def stand_in(boxes, scores, anchors):
            return tuple(tf.constant(0.0) for _ in range(4))

        spec = tf.TensorSpec([1, 6, 4], name="x")
        path = saved(
            tmp_path,
            None,
            spec,
            serving_default=lambda x: stand_in(x, tf.sigmoid(x[..., :3]), tf.constant(anchors)),
        )
    source = imported(path)
    assert kinds(source.model)[name] == 1
    assert [y.shape for y in run(source, normal(1, 6, 4))] == [(1, 3, 4), (1, 3), (1, 3), (1,)]


def test_ops_that_reach_outside_are_refused_before_they_run(tmp_path):
    target = str(tmp_path / "written")

    def writes(x):
        tf.io.write_file(target, "text")
        return x

    def writes_in_a_branch(x):
        return tf.cond(x[0, 0] > 0, lambda: writes(x), lambda: x)

    def prints_to_a_file(x):
        tf.print(x, output_stream=f"file://{target}")
        return x

    def saves(x):
        tf.raw_ops.SaveV2(prefix=target, tensor_names=["x"], shape_and_slices=[""], tensors=[x])
        return x

    for function, op in (
        (writes, "WriteFile"),
        (writes_in_a_branch, "WriteFile"),
        (prints_to_a_file, "PrintV2"),
        (saves, "SaveV2"),
        (lambda x: tf.numpy_function(np.abs, [x], tf.float32), "PyFunc"),
    ):
        graph = write_frozen_graph(tmp_path / "model.pb", function, [1, 4])
        for path in (saved(tmp_path, serving_default=function), graph):
            error = refusal(path)
            assert (error.code, op in error.message) == ("unsafe_model", True)
    assert not list(tmp_path.glob("written*"))


def test_an_init_op_is_checked_too(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [1, 4])
        init = tf.io.write_file(str(tmp_path / "written"), "text", name="init")
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": -x}, init)
    assert "Node init has the op WriteFile" in refusal(tmp_path / "model").message
    assert not (tmp_path / "written").exists()


def test_asserts_and_prints_are_dropped(tmp_path):
    def checked(x):
        tf.debugging.assert_less(x, 100.0)
        tf.print(x)
        return -x

    assert kinds(imported(saved(tmp_path, serving_default=checked)).model) == {"NEG": 1}


def test_what_cannot_be_imported_is_named(tmp_path):
    assert "no signature" in refusal(saved(tmp_path)).message
    text = tf.TensorSpec([1], tf.string, name="text")
    assert (
        "type string"
        in refusal(saved(tmp_path, None, text, f=lambda text: tf.strings.length(text))).message
    )
    assert (
        "no kernel for the op Cholesky"
        in refusal(saved(tmp_path, f=lambda x: tf.linalg.cholesky(tf.reshape(x, [2, 2])))).message
    )
    path = write_frozen_graph(tmp_path / "model.pb", lambda x: x @ WEIGHTS, [1, 4])
    path.write_bytes(path.read_bytes()[:500])
    assert refusal(path).code == "bad_model"
