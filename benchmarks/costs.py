"""Measures each kernel at several sizes, and fits the table of a backend's cost model.

    python -m benchmarks.costs TARGET [--write]

For litert it times XNNPACK on one thread, so run it on an idle CPU with int8 dot products, as a
phone has. For tflite-micro it times the reference kernels, and for an NPU it asks Vela.
"""

from __future__ import annotations

import argparse
import json
import platform
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy.optimize import nnls

from benchmarks.tables import print_table
from quant.backends import cost
from quant.backends.litert.runtime import RunError, Session
from quant.backends.litert.spellings import delegated
from quant.backends.litert.writer import serialize
from quant.backends.registry import BACKENDS
from quant.check import vela
from quant.check.devices import table_refusals
from quant.ir.graph import Model
from quant.system.isolate import ToolError
from testkit import sized_zoo

_SECONDS, _MIN_RUNS = 0.01, 5
_HANDOVERS = 40

Measure = Callable[[Model], tuple[float, bool]]  # microseconds, and whether XNNPACK ran it


def _inputs(model: Model) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.uniform(1, 9, t.shape).astype(t.dtype) for t in model.subgraphs[0].inputs]


def _fastest(run: Callable[[], object]) -> float:
    times, deadline = list[float](), time.perf_counter() + _SECONDS
    while len(times) < _MIN_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def on_litert(model: Model) -> tuple[float, bool]:
    session = Session(serialize(model))
    session.run(_inputs(model))
    return _fastest(partial(session.native.Invoke, 0)), not session.ops_off_xnnpack()


def on_micro(model: Model) -> tuple[float, bool]:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(serialize(model), arena_size=1 << 25)
    for place, values in enumerate(_inputs(model)):
        interpreter.set_input(values, place)
    return _fastest(interpreter.invoke), True


def on_vela(model: Model, target: str) -> tuple[float, bool]:
    import ethosu.vela.vela  # noqa: F401  # here, so that each forked compilation has it

    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        Path(file.name).write_bytes(serialize(model))
        return 1e3 * vela.compile_file(Path(file.name), target).estimates["inference_ms"], True


def measurements(target: str, measure: Measure) -> Iterator[tuple[str, Any, float, bool]]:
    """Each kernel's name, its work, its microseconds, and whether it was delegated."""
    backend = BACKENDS[target]
    for model in sized_zoo.models(small=backend.is_device):
        op = model.subgraphs[0].ops[-1]
        if not table_refusals(model, backend):
            try:
                found = measure(model)
            except (RunError, ToolError, KeyError):  # a size past the kernel's limits
                continue
            form = cost.written_form(op)
            yield cost.kernel_name(op.label, form), cost.work(op), *found
            if not backend.is_device and form.weights != "int4" and delegated(op, False) != [op]:
                model.subgraphs[0].ops = delegated(op, exact=False)
                name = cost.kernel_name(f"{op.label} {cost.SPELLED}", form)
                yield name, cost.work(op), *measure(model)


def fit(target: str, measure: Measure, machine: str) -> tuple[cost.Table, list[float]]:
    """The table with the least relative error, and each measurement's ratio to its estimate."""
    timed = not target.startswith("ethos")
    empty = 0.8 * measure(sized_zoo.chain("ADD", 1))[0] if timed else 0.0  # Python's own call
    kernels: defaultdict[str, list[Any]] = defaultdict(list)
    for name, work, microseconds, taken in measurements(target, measure):
        kernels[name].append((work, max(microseconds - empty, 0.02), taken))
    table, ratios = {}, []
    for name, seen in sorted(kernels.items()):
        amounts, times, delegations = map(np.array, zip(*seen, strict=True))
        relative = amounts / times[:, None]
        units = np.maximum(relative.max(axis=0), 1e-30)
        rates = nnls(relative / units, np.ones(len(times)))[0] / units
        table[name] = cost.Rates(_rounded(rates), bool(delegations.mean() > 0.5))
        ratios += (relative @ rates).tolist()
    for compute in ("float32", "dynamic", "int8", "int16"):
        plain = [r.microseconds for name, r in table.items() if name.endswith(compute)]
        if plain:
            table[f"* {compute}"] = cost.Rates(
                _rounded(np.median(plain, axis=0)), target != "litert"
            )
    handover = 0.0
    if target == "litert":
        apart, fused = (measure(sized_zoo.chain(k, _HANDOVERS))[0] for k in ("MAXIMUM", "ADD"))
        handover = round((apart - fused) / _HANDOVERS, 3)
    return cost.Table(machine, handover, table), ratios


def _rounded(rates: Any) -> tuple[float, ...]:
    return tuple(float(f"{rate:.3g}") for rate in rates)


def _processor() -> str:
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    features = re.findall(r"\b(avx512_vnni|avx_vnni|asimddp|i8mm)\b", info)
    return f"{name[1] if name else platform.processor()} ({', '.join(sorted(set(features)))})"


def _as_json(table: cost.Table) -> str:
    """A kernel to a line, so that a new fit makes a readable diff."""
    fields = msgspec.to_builtins(table)
    rows = ",\n".join(
        f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in fields.pop("kernels").items()
    )
    return f'{json.dumps(fields)[:-1]}, "kernels": {{\n{rows}\n}}}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a backend's cost model.")
    parser.add_argument("target", choices=[name for name in BACKENDS if name != "litert-gpu"])
    parser.add_argument("--write", action="store_true", help="replace the table that jobs use")
    options = parser.parse_args()
    clocks: dict[str, Measure] = {"litert": on_litert, "tflite-micro": on_micro}
    measure = clocks.get(options.target, partial(on_vela, target=options.target))
    machine = _processor() if options.target in clocks else "Vela's estimates"
    table, ratios = fit(options.target, measure, machine)
    errors = np.quantile(np.abs(np.subtract(ratios, 1)), [0.5, 0.9])
    row = [len(table.kernels), len(ratios), *(f"{error:.0%}" for error in errors)]
    print_table(machine, ["kernels", "measurements", "median error", "nine in ten"], [row])
    if options.write:
        Path(cost.__file__).with_name("costs").joinpath(f"{options.target}.json").write_text(
            _as_json(table)
        )


if __name__ == "__main__":
    main()
