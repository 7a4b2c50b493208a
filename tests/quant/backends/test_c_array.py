import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant.backends import c_array
from quant.backends.litert.writer import serialize
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Grid
from testkit.builder import small_classifier

MAIN = """
#include <cstdint>
#include <cstdio>
#include "2 my-model.h"
struct Resolver {
  unsigned added = 0;
  int AddConv2D() { ++added; return 0; }
  int AddDepthwiseConv2D() { ++added; return 0; }
  int AddMean() { ++added; return 0; }
  int AddFullyConnected() { ++added; return 0; }
};
int main() {
  Resolver resolver;
  if (!model_2_my_model_add_ops(resolver) || resolver.added + 1 != model_2_my_model_op_count)
    return 1;
  if (reinterpret_cast<std::uintptr_t>(model_2_my_model_data) % 16) return 2;
  if (model_2_my_model_input0_scale != 0.1f || model_2_my_model_input0_zero_point != -3) return 3;
  std::fwrite(model_2_my_model_data, 1, model_2_my_model_size, stdout);
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_compiles_to_the_same_bytes_whatever_the_names(tmp_path):
    model = small_classifier()
    main = model.subgraphs[0]
    first = main.inputs[0]
    first.name, first.dtype, first.grid = "x\n#error */ \\", "int8", Grid.full("int8", 0.1, -3)
    main.ops.append(Op("CUSTOM", [first], [Tensor("y", (1,))], custom_code="Mine\n#error ??/"))
    content, name = serialize(model), "2 my-model.cc"
    (tmp_path / name).write_bytes(b"".join(c_array.source([content], name)))
    (tmp_path / "2 my-model.h").write_bytes(c_array.header([content], name))
    (tmp_path / "main.cc").write_text(MAIN)
    flags = ["-std=c++11", "-Wall", "-Wextra", "-Werror", "-pedantic"]
    subprocess.run(["g++", *flags, "main.cc", "2 my-model.cc"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out") == content


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.binary(max_size=70), max_size=5), st.text())
def test_any_chunks_and_any_name(chunks, name):
    text = b"".join(c_array.source(chunks, name)).decode("ascii")
    array = text[text.index("{") : text.index("}")]
    assert bytes.fromhex("".join(re.findall(r"0x(\w\w),", array))) == b"".join(chunks)
    assert re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", c_array.identifier(name))
