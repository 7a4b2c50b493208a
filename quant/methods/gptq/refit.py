"""Fits each filter and bias, in the order of the graph, to the errors of the layers before it.

The layer's quantized input comes from the real kernels. Its target is the float layer on the
float input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from quant.analysis.tails import Profile
from quant.backends.litert.runtime import to_stored
from quant.data.workload import Calls, Subset
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.methods.gptq.effort import Effort
from quant.methods.gptq.fitting import Inputs, fit_layer, fit_table
from quant.methods.gptq.installing import Fits, Installer, fit_key, float_step
from quant.methods.gptq.layers import Layer
from quant.methods.gptq.selection import Selection
from quant.methods.region import Stream, can_stream
from quant.ops.roles import filter_layout
from quant.plan import Plan
from quant.plan.lower import Lowering
from quant.system.parallel import ahead


@dataclass(frozen=True)
class Refit:
    """Fits the filters of a model's subgraphs. It changes neither the model nor the plan."""

    model: Model
    plan: Plan
    profiles: Mapping[Tensor, Profile]
    effort: Effort
    threads: int

    def fits(self, calls: Calls, progress: Callable[[float], None]) -> Fits:
        fits = Fits()
        for entry in self.model.entries():
            if entry.key in calls and can_stream(entry.subgraph):
                fits |= self._fit(entry.subgraph, calls[entry.key], progress)
        return fits

    def _fit(self, subgraph: Subgraph, samples: Subset, progress: Callable[[float], None]) -> Fits:
        steps, selection = self.plan.steps, Selection(self.model, self.plan)
        layers = list(selection.layers(subgraph, self.profiles, self.effort))
        tied = {fit_key(layer.ops[0], steps[layer.ops[0]]) for layer in layers if layer.looked_up}
        fits = self._tables(selection.tables(subgraph))
        if not layers or not subgraph.inputs:
            return fits
        picked = samples.spread(self.effort.samples(subgraph, self.plan, samples[0]))
        batch = [picked[position] for position in range(len(picked))]
        last_use = {t: place for place, op in enumerate(subgraph.ops) for t in op.operands}
        floats = Stream(subgraph.inputs, batch, self.model.subgraphs, self.threads)
        targets = ahead(_float_inputs(floats, subgraph.ops, layers, last_use), self.threads)

        lowering, installer = Lowering(subgraph, self.plan), Installer(fits)
        stored = [list(map(to_stored, sample, lowering.inputs)) for sample in batch]
        stream = Stream(lowering.inputs, stored, self.model.subgraphs, self.threads)
        del batch, stored
        lowered = done = 0
        for layer, (exact, skip) in zip(layers, targets, strict=True):
            for op in subgraph.ops[lowered : layer.place]:
                step = steps[op]
                # A tied table waits for its product. Fitting to a draft's errors would mislead.
                if fit_key(op, step) in tied and filter_layout(op) == "table":
                    step = float_step(op)
                for new, new_step in installer.installed(op, step):
                    lowering.add(new, new_step)
            own = [steps[op] for op in layer.ops]
            source = lowering.form(layer.source, own[0].inputs[0])
            live = {tensor for tensor, place in last_use.items() if place >= layer.place}
            stream.advance(lowering.ops[done:], lowering.forms_of(installer.with_forms(live)))
            lowered, done = layer.place, len(lowering.ops)
            if layer.skip and skip is not None:
                held = lowering.native[layer.skip]
                skip = skip - layer.rows(stream.values[held], held.grid, skip.shape[2])
            inputs = Inputs(exact, layer.patches(stream.values[source], source.grid), skip)
            found = fit_layer(layer, own, inputs, self.effort, self.threads)
            fits |= zip(map(fit_key, layer.ops, own), found or (), strict=False)
            progress(layer.place / len(subgraph.ops))
        return fits

    def _tables(self, lookups: Iterable[Op]) -> Fits:
        steps = self.plan.steps
        distinct = {fit_key(op, steps[op]): op for op in lookups}
        return {
            key: fit_table(op.input(1).values, steps[op].input(1), self.effort, self.threads)
            for key, op in distinct.items()
        }


def _float_inputs(
    stream: Stream, ops: list[Op], layers: list[Layer], last_use: Mapping[Tensor, int]
) -> Iterator[tuple[Array, Array | None]]:
    done = 0
    for layer in layers:
        live = {tensor for tensor, place in last_use.items() if place >= layer.place}
        stream.advance(ops[done : layer.place], live)
        done, units = layer.place, layer.ops[0].input(1).shape[0]
        skip = layer.rows(stream.values[layer.skip], None, units) if layer.skip else None
        yield layer.patches(stream.values[layer.source], None), skip
