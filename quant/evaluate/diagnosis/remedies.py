"""Finds the least change to a recipe that is expected to remove enough of a plan's error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quant.api.recipe import IoType, LayerScheme, Recipe, changed, name_pattern
from quant.backends.backend import Backend
from quant.backends.registry import BACKENDS
from quant.evaluate.diagnosis.blame import NOTABLE_SHARE, SHARED, Blame, Side
from quant.evaluate.diagnosis.sources import ErrorSource
from quant.evaluate.measure import Measurement
from quant.ir.graph import Op
from quant.ir.precision import FLOAT32, Precision
from quant.plan.widening import wide_scheme

# A remedy aims at a third of what makes a file degraded, since estimates are rough.
_AIM = 0.005
_INT16_STEPS = 128  # to a step of int8; its grid is symmetric, so it may waste half its codes
# Past these, the search of `auto` does better than a list of overrides.
_MOST_WIDENED = 16
_MOST_RAISED = 0.75  # of the weights that have under 8 bits

Change = dict[str, Any]


@dataclass(frozen=True)
class Remedy:
    text: str
    change: Change | None = None


@dataclass
class _Cure:
    """`settings` are recipe fields, by the words that ask for them."""

    removed: float = 0.0
    raised: dict[Op, Precision] = field(default_factory=dict)  # finer weights
    widened: dict[Op, Precision] = field(default_factory=dict)  # finer activations
    ends: dict[Side, IoType] = field(default_factory=dict)
    settings: dict[str, Change] = field(default_factory=dict)

    def add(self, other: _Cure) -> None:
        self.removed += other.removed
        self.raised |= other.raised
        self.settings |= other.settings
        # Of two cures for one place, the one that leaves integers behind is the wider.
        self.widened |= {
            op: to
            for op, to in other.widened.items()
            if op not in self.widened or not to.is_integer
        }
        self.ends |= {
            side: to for side, to in other.ends.items() if self.ends.get(side) != "float32"
        }


@dataclass(frozen=True)
class Remedies:
    """`asked` is the user's recipe, and `recipe` the resolved one that made the file."""

    blame: Blame
    measured: Measurement
    asked: Recipe
    recipe: Recipe
    has_data: bool

    @cached_property
    def _target(self) -> Backend:
        return BACKENDS[self.recipe.target]

    @cached_property
    def _allowed(self) -> float:
        """The estimated error that may stay. Estimates that fall short of the loss count more."""
        return _AIM * min(self.blame.total / max(self.measured.loss, 1e-12), 1)

    @cached_property
    def _sides_at_fault(self) -> set[Side]:
        """Another type at an end changes the caller's code, so it takes an error that matters."""
        errors = dict[Side, float]()
        for source in self.blame.sources:
            for side in set(self.blame.ends_of(source.tensor).values()):
                errors[side] = errors.get(side, 0) + source.error
        return {side for side, error in errors.items() if error > self._allowed}

    def for_some(self, sources: list[ErrorSource]) -> Remedy | None:
        """None where the file loses too little for a change to show."""
        whole = _Cure()
        for source in sources:
            if source.error >= NOTABLE_SHARE * sources[0].error:
                whole.add(self._cure(source) or _Cure())
        helps = self.measured.loss > _AIM and whole.removed >= NOTABLE_SHARE * self.blame.total
        return self._remedy(whole) if helps else None

    def for_all(self) -> Remedy:
        """Cures for the largest sources, until little of the error is left."""
        split = _Cure()
        for source in self.blame.sources:
            split.add(self._split(source) or _Cure())
        # It keeps every type, and the other estimates mean little while a part is erased.
        if split.removed > self.blame.total / 2 and (remedy := self._remedy(split)):
            return remedy
        whole, incurable = _Cure(), 0.0
        for source in self.blame.sources:
            if self.blame.total - whole.removed - incurable <= self._allowed:
                break
            cure = self._cure(source) or _Cure()
            whole.add(cure)
            incurable += source.error - cure.removed
        helps = whole.removed > self.blame.total / 4
        return (self._remedy(whole) if helps else None) or self._without_estimates()

    def _cure(self, source: ErrorSource) -> _Cure | None:
        if source.kind == "weights":
            return self._finer_weights(source)
        if source.kind == "clipping" and self.recipe.activations.method != "auto":
            setting: Change = {"activations": {"method": "auto"}}
            return _Cure(source.error, settings={"let the method auto choose the ranges": setting})
        if (bits := self.recipe.activations.num_bits or 8) < 8:
            setting = {"activations": {"num_bits": None}}
            removed = source.error * (1 - 4.0 ** (bits - 8))
            return _Cure(removed, settings={"give the activations 8 bits": setting})
        return self._split(source) or self._finer_activation(source)

    def _finer_weights(self, source: ErrorSource) -> _Cure | None:
        precision = self.blame.plan.steps[source.op].precision
        if precision.weight_bits < 8:
            removed = source.error * (1 - 4.0 ** (precision.weight_bits - 8))
            return _Cure(removed, raised={source.op: replace(precision, weight_bits=8)})
        if not self.recipe.weights.per_axis:
            setting = {"weights": {"per_axis": True}}
            return _Cure(source.error, settings={"give each channel its own scale": setting})
        if self._target.runs_scheme("float16"):
            return _Cure(source.error, raised={source.op: Precision.of("float16")})
        # On a device, float weights cost four times the flash.
        if source.error >= NOTABLE_SHARE * self.blame.total and self._target.runs(
            source.op, "float32"
        ):
            return _Cure(source.error, widened={source.op: FLOAT32})
        return None

    def _finer_activation(self, source: ErrorSource) -> _Cure | None:
        blame, tensor = self.blame, source.tensor
        profile, grid, ends = blame.profiles[tensor], source.grid, blame.ends_of(tensor)
        assert grid is not None
        if ends and not self._sides_at_fault.issuperset(ends.values()):
            return None
        left = profile.rounding_error(grid.step / _INT16_STEPS)
        needs_float = grid.dtype == "int16" or left > self._allowed / 2
        ops = blame.around.get(tensor, [])
        if needs_float and not all(self._target.runs(op, "float32") for op in ops):
            if grid.dtype == "int16":
                return None
            needs_float = False
        cure = _Cure(source.error - (0 if needs_float else min(left, source.error)))
        cure.ends = dict.fromkeys(ends.values(), "float32" if needs_float else "int16")
        for op in ops:
            wide = Precision.of(wide_scheme(op, self._target))
            cure.widened[op] = FLOAT32 if needs_float and wide.is_integer else wide
        return cure if cure.ends or cure.widened else None

    def _split(self, source: ErrorSource) -> _Cure | None:
        """For a part of an output that the planner found it could split."""
        ends = {end.name for end in self.blame.ends_of(source.tensor)}
        splits = any(
            finding.tensor in ends and "split_outputs" in (finding.recipe_change or {})
            for finding in self.blame.plan.findings
        )
        if not (splits and source.grid and source.kind == "rounding"):
            return None
        if (ratio := self.blame.sharing(source.tensor, source.grid)) < SHARED:
            return None
        setting = {"give each part of the output its own scale": {"split_outputs": True}}
        return _Cure(source.error * (1 - ratio**-2), settings=setting)

    def _remedy(self, cure: _Cure) -> Remedy | None:
        """None where only layers would change, which a search has already tried."""
        searched = self.asked.scheme == "auto" or self.asked.goal is not None
        beyond = any(self._is_beyond_search(op, cure) for op in (*cure.raised, *cure.widened))
        narrowed = bool(cure.raised) and (self.asked.weights.num_bits or 8) < 8
        steps = [*self._end_steps(cure), *cure.settings.items(), *self._layer_steps(cure)]
        if not steps or (searched and not (cure.ends or cure.settings or beyond or narrowed)):
            return None
        change: Change = {}
        for _, step in steps:
            change = changed(change, step)
        words = ", and ".join(words for words, _ in steps)
        share = min(cure.removed / self.blame.total, 0.99)
        text = f"{words[0].upper()}{words[1:]}. That removes an estimated {share:.0%} of the error."
        return Remedy(text, change)

    def _is_beyond_search(self, op: Op, cure: _Cure) -> bool:
        """A search leaves the user's overrides alone, and puts no float layer on a device."""
        in_float = op in cure.widened and not cure.widened[op].is_integer
        overridden = any(row.fits(op.layer) for row in self.asked.overrides)
        return overridden or (in_float and self._target.is_device)

    def _end_steps(self, cure: _Cure) -> Iterator[tuple[str, Change]]:
        if not (ends := cure.ends):
            return
        if any(not output.binding and output.figures for output in self.measured.outputs):
            widest: IoType = "float32" if "float32" in ends.values() else "int16"
            ends = {"input": widest, "output": widest}  # state is fed back as it is stored
        both = {"input": self.recipe.ends.input, "output": self.recipe.ends.output} | ends
        words = " and ".join(f"{side}s {kind}" for side, kind in sorted(ends.items()))
        if len(ends) > len(kinds := set(ends.values())):
            words = f"inputs and outputs {kinds.pop()}"
        yield f"make the {words}", {"io": both}

    def _layer_steps(self, cure: _Cure) -> Iterator[tuple[str, Change]]:
        ops = [*cure.widened, *cure.raised]
        if self._is_most(cure) and self.has_data:
            ops = [op for op in ops if self._is_beyond_search(op, cure)]
            if change := self._automatic():
                yield "use the scheme auto, which widens layers until the task is kept", change
        if rows := {op.layer: self._row(op, cure) for op in ops}:
            counts = Counter(row["scheme"] for row in rows.values())
            names = [name for name, _ in rows]
            layers = names[0] if len(names) == 1 else f"{len(names)} layers"
            schemes = ", ".join(f"{n} to {scheme}" for scheme, n in counts.most_common())
            to = f"to {next(iter(counts))}" if len(counts) == 1 else f"({schemes})"
            finer = all(
                op not in cure.widened and cure.raised[op].weights == "integer" for op in ops
            )
            words = f"give {layers} 8-bit weights" if finer else f"move {layers} {to}"
            yield words, {"overrides": list(rows.values())}

    def _row(self, op: Op, cure: _Cure) -> Change:
        raised = cure.raised.get(op)
        precision = (
            raised if raised and raised.weights == "float16" else cure.widened.get(op, raised)
        )
        assert precision is not None
        scheme: LayerScheme = precision.scheme
        name, kind = op.layer
        return {"match": name_pattern(name), "op": kind, "scheme": scheme}

    def _is_most(self, cure: _Cure) -> bool:
        narrow = {
            source.op: source.tensor.size
            for source in self.blame.sources
            if source.kind == "weights"
            and self.blame.plan.steps[source.op].precision.weight_bits < 8
        }
        raised = sum(narrow.get(op, 0) for op in {*cure.raised, *cure.widened})
        many = len({op.layer for op in cure.widened}) > _MOST_WIDENED
        return many or (len(narrow) > 1 and raised > _MOST_RAISED * sum(narrow.values()))

    def _automatic(self) -> Change:
        """What it takes for `auto` to search freely."""
        change: Change = {} if self.asked.scheme == "auto" else {"scheme": "auto"}
        if change and self.asked.effort == "fast":
            change["effort"] = "balanced"
        if self.asked.weights.block_size or (self.asked.weights.num_bits or 8) < 8:
            change["weights"] = {"num_bits": None, "block_size": None}
        return change

    def _without_estimates(self) -> Remedy:
        if self.asked.goal and self.asked.goal.max_bytes:
            text = "Raise the goal's max_bytes, or drop the goal for a file that keeps the task."
            return Remedy(text, {"goal": None} | self._automatic())
        if any(op.trained_grid for op in self.blame.plan.steps):
            return Remedy(
                "The model's trained grids are kept. Give the layers that lack them fake-quant "
                "nodes too, or quantize the float model."
            )
        if self.recipe.effort == "fast" and (self.recipe.weights.num_bits or 8) < 8:
            text = "Use effort balanced, which fits the weights to the samples."
            return Remedy(text, {"effort": "balanced"})
        if change := self._automatic():
            return Remedy(
                "Use the scheme auto, which widens layers until the task is kept.", change
            )
        return Remedy(
            "No recipe is expected to do better on this target. Calibrate on more samples, or "
            "train the model with fake-quant nodes."
        )
