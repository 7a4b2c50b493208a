import io
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

from quant.api.errors import InputError
from quant.backends.litert import writer
from quant.backends.litert.reader import read
from quant.backends.litert.writer import serialize
from quant.ir.graph import Model, Signature, Subgraph, Tensor
from quant.ir.grid import Grid
from quant.ir.weights import Weight
from testkit.builder import Builder, small_classifier
from testkit.flow import FlowBuilder, recurrent_layer
from testkit.jobs import convert, normal_data
from testkit.zoo import RULED, case


def repacked(content, edit):
    """The file as the generated code writes it, after an edit of its tables."""
    root, builder = generated.ModelT.InitFromPackedBuf(content, 0), flatbuffers.Builder()
    edit(root)
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def looping():
    net = FlowBuilder()
    return net.model(*recurrent_layer(net, net.input([3, 1, 2])))


def test_writing_what_was_read_gives_the_same_bytes():
    for model in [looping(), *(case(build)[0] for build in RULED.values())]:
        content = serialize(model)
        assert serialize(read(content)) == content


def test_a_job_keeps_order_names_signatures_metadata_and_attachments(tmp_path):
    net = Builder()
    b, a = net.input([1, 8], "b:0"), net.input([1, 8], "ä")
    model = net.model(net.dense(a, 4, name="second"), net.dense(b, 2, name="first"))
    model.signatures = [Signature("go", 0, {"ä": 1, "b": 0}, {"one": 1, "two": 0})]
    model.metadata = {"TFLITE_METADATA": b"\1\2\3", "min_runtime_version": b"1.5.0"}
    source = io.BytesIO(serialize(model))
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    result = convert(tmp_path, source.getvalue(), io="int8")
    assert [tensor.name for tensor in result.model.subgraphs[0].inputs] == ["b:0", "ä"]
    assert [tensor.name for tensor in result.model.subgraphs[0].outputs] == ["second", "first"]
    assert result.model.signatures == model.signatures
    assert result.model.metadata == {
        "TFLITE_METADATA": b"\1\2\3",
        "min_runtime_version": b"2.14.0".ljust(16, b"\0"),
    }
    assert zipfile.ZipFile(io.BytesIO(result.content)).read("labels.txt") == b"cat\ndog\n"
    assert result.sqnr_db() > 30


def test_op_codes_in_the_old_and_the_new_field():
    def as_old(root):
        for code in root.operatorCodes:
            code.builtinCode = 0

    model = small_classifier()
    old = read(repacked(serialize(model), as_old))
    assert [op.kind for op in old.ops()] == [op.kind for op in model.ops()]
    (code,) = generated.ModelT.InitFromPackedBuf(serialize(case(RULED["GELU"])[0]), 0).operatorCodes
    assert (code.deprecatedBuiltinCode, code.builtinCode) == (127, generated.BuiltinOperator.GELU)


@pytest.mark.parametrize("by_offset", [False, True])
@pytest.mark.parametrize("dtype", ["int2", "int4", "int8"])
def test_codes_are_packed_and_aligned(dtype, by_offset, monkeypatch):
    if by_offset:
        monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    grid, random = Grid.full(dtype, [0.5, 0.25, 2]), np.random.default_rng(0)
    codes = [random.integers(grid.low, grid.high + 1, (3, n), np.int8) for n in range(1, 8)]
    tensors = [Tensor("w", values.shape, dtype, Weight(values), grid) for values in codes]
    content = serialize(Model([Subgraph([], tensors, [])]))
    for tensor, values in zip(read(content).subgraphs[0].outputs, codes, strict=True):
        assert np.array_equal(tensor.values, values)
        assert tensor.grid.key == grid.key
    root, start = (
        generated.Model.GetRootAs(content, 0),
        np.frombuffer(content, np.uint8).ctypes.data,
    )
    for buffer, values in zip(map(root.Buffers, range(1, 8)), codes, strict=True):
        assert (buffer.Offset() or buffer.DataAsNumpy().ctypes.data - start) % 16 == 0
        assert (buffer.Size() or buffer.DataLength()) == -(-values.size * int(dtype[3:]) // 8)


def test_a_truncated_file_is_refused():
    content = serialize(looping())
    for size in range(0, len(content) - 32, 53):
        with pytest.raises(InputError):
            read(content[:size])


def test_flipped_bytes_give_a_model_or_a_message():
    content, random = serialize(looping()), np.random.default_rng(0)
    refused = 0
    for _ in range(300):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(8, len(content), 3)] = random.integers(0, 256, 3)
        try:
            read(damaged.tobytes())
        except InputError:
            refused += 1
    assert 0 < refused < 300


def first_op(**fields):
    return lambda root: vars(root.subgraphs[0].operators[0]).update(fields)


@pytest.mark.parametrize(
    "edit",
    [
        first_op(inputs=[0, 999, 2]),
        first_op(inputs=[0]),
        first_op(inputs=[0, -1, 2]),
        first_op(outputs=[]),
        first_op(opcodeIndex=77),
        first_op(builtinOptions=None, builtinOptionsType=0),
        lambda root: root.subgraphs[0].operators.reverse(),
        lambda root: setattr(root.subgraphs[0].tensors[1], "shape", [8, 3, 3, 30]),
        lambda root: setattr(root.subgraphs[0].tensors[1], "shape", [8, 27]),
        lambda root: setattr(root.subgraphs[0].tensors[1], "buffer", 999),
        lambda root: setattr(root.subgraphs[0].tensors[1], "buffer", 0),
        lambda root: setattr(root.subgraphs[0], "outputs", []),
    ],
)
def test_a_graph_that_makes_no_sense_gets_a_message(edit, tmp_path):
    model = small_classifier()
    model.signatures = []
    with pytest.raises(InputError):
        convert(tmp_path, repacked(serialize(model), edit), normal_data(model))
