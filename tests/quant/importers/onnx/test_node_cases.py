"""A sample of ONNX's own test cases. `python -m benchmarks.onnx.nodes` runs them all."""

from collections import defaultdict

from quant.importers.onnx.table import CONVERTERS, SPELLED_OUT, qualified
from testkit.onnx_cases import node_cases, outcome

# These take a graph or a sequence that no case has alone, or are not in the standard.
NO_LONE_CASE = (
    "com.microsoft",
    "Loop",
    "Sequence",
    "ConcatFromSequence",
    "SplitToSequence",
    "Simplified",
)


def test_each_op_of_the_table_passes_and_each_other_is_refused_by_name(tmp_path):
    by_op = defaultdict(list)
    for case in node_cases():
        if len(case.model.graph.node) == 1:
            by_op[qualified(case.model.graph.node[0])].append(case)
    passing = set()
    for kind, cases in by_op.items():
        for count, case in enumerate(cases):
            if count < 2 or (kind not in passing and kind in (*CONVERTERS, *SPELLED_OUT)):
                result, cause = outcome(case, tmp_path, frozen=True)
                assert result != "wrong", (case.name, cause)
                assert (
                    result == "passed"
                    or kind in cause
                    or cause.startswith(("Input", "Output", "The model has opset"))
                )
                passing |= {kind} if result == "passed" else set()
    untried = {kind for kind in (*CONVERTERS, *SPELLED_OUT) if kind not in passing}
    assert not {kind for kind in untried if not kind.startswith(NO_LONE_CASE)}
