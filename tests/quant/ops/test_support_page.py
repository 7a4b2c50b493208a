"""Keeps the table in docs/support.md equal to the definitions of the ops."""

import re
from pathlib import Path
from typing import get_args

from quant.api.recipe import LayerScheme
from quant.importers.formats import Format
from quant.importers.onnx.table import CONVERTERS, SPELLED_OUT
from quant.ops.registry import OPS
from quant.passes.canonicalize import specialize
from testkit.zoo import VARIANTS, case
from tests.quant.ops.test_kernels import FLOAT_IN_INT16

INTEGER = {kind: row for kind, row in OPS.items() if row.integer}
PAGE = (Path(__file__).parents[3] / "docs" / "support.md").read_text()


def rows(wanted):
    table = [[cell.strip() for cell in line.split("|")] for line in PAGE.splitlines()]
    return {
        name: tuple(cells[3:6])
        for cells in table
        if cells[1:2] == [wanted]
        for name in re.findall(r"`(\S+?)`", cells[2])
    }


def columns(kind, rule):
    if rule.filter:
        widths = (rule.filter.int8, rule.filter.int16, rule.filter.hybrid)
        return tuple(", ".join(map(str, bits)) or "no" for bits in widths)
    return (
        "yes",
        "yes" if rule.integer.int16_version else "no" if kind in FLOAT_IN_INT16 else "rewritten",
        "",
    )


def test_the_ops_are_those_of_the_rule_table_and_the_rewrites():
    tested = {op.kind for build in VARIANTS.values() for op in case(build, 0)[0].ops()}
    expected = dict.fromkeys(tested - INTEGER.keys(), ("rewritten", "rewritten", ""))
    assert rows("op") == expected | {kind: columns(kind, rule) for kind, rule in INTEGER.items()}


def test_every_format_and_scheme_is_listed():
    assert rows("format").keys() == set(get_args(Format))
    assert rows("scheme").keys() == set(get_args(LayerScheme))


def test_the_onnx_ops_are_those_of_the_importers_table():
    _, standard, _, runtime, _ = PAGE.split("## ONNX ops\n\n")[1].split("\n\n", 4)
    listed = re.findall(r"\w+", standard) + [
        f"com.microsoft.{n}" for n in re.findall(r"\w+", runtime)
    ]
    assert sorted(listed) == sorted([*CONVERTERS, *SPELLED_OUT])


def test_the_limits_are_those_of_the_code():
    assert f"{specialize.MAX_UNROLLED_STEPS} steps" in PAGE
    assert f"{specialize.MAX_UNROLLED_OPS:,} ops" in PAGE
    assert f"{specialize.MAX_UNROLLED_WEIGHTS // 10**6} million" in PAGE
    assert f"{specialize.MAX_GROWTH:,} values" in PAGE
