"""Works out all that is known before a model runs: shapes, constants, branches and trip counts.

One walk through each entry copies the ops that depend on an input and evaluates the others.
Subgraphs that nothing calls any more are left behind.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.backends.litert.reader import MAX_TENSORS
from quant.ir.dtypes import OPAQUE_TYPES
from quant.ir.edit import prune
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ops.chain import identity
from quant.ops.registry import definition
from quant.ops.roles import constant_filter, has_role, result_shapes
from quant.passes.canonicalize.composites import has_kernel
from quant.passes.canonicalize.evaluator import Evaluator
from quant.passes.canonicalize.lists import Lists

# A loop stays a loop past any of these. Each step adds to the file, and XNNPACK packs a copy of
# the weights for it. Devices run loops poorly or not at all, so steps are not counted for them.
MAX_UNROLLED_STEPS = 128
MAX_UNROLLED_OPS = 16_000
MAX_UNROLLED_WEIGHTS = 1 << 26
MAX_CALL_DEPTH = 32
# Folding may add this many values to the file. A larger broadcast stays an op.
MAX_GROWTH = 4096

_LIST_OPS = ("GATHER", "SLICE", "CONCATENATION", "DYNAMIC_UPDATE_SLICE")


def steps_to_unroll(recipe: Recipe, has_data: bool) -> int:
    """With float activations a loop computes as well as its steps do, in a smaller file."""
    if not recipe.has_integer_ops and not (recipe.scheme == "auto" and has_data):
        return 0
    return MAX_UNROLLED_STEPS if recipe.target == "litert" else MAX_UNROLLED_OPS


def specialized(
    model: Model, inputs: Mapping[Tensor, Tensor], max_steps: int, composites: bool = False
) -> Model:
    """`inputs` replaces the entries' inputs. The entries keep their keys and their order."""
    entries = model.entries()
    shared = _Shared(model, max_steps, composites, [entry.subgraph for entry in entries])
    for place, entry in enumerate(entries):
        sized = [inputs.get(tensor, tensor) for tensor in entry.subgraph.inputs]
        shared.built[place] = _Walk(shared).build(entry.subgraph, sized, sized, is_entry=True)
    places = {entry.index: place for place, entry in enumerate(entries)}
    signatures = [replace(s, subgraph=places[s.subgraph]) for s in model.signatures]
    return replace(model, subgraphs=shared.built, signatures=signatures)


class _Shared:
    def __init__(
        self, source: Model, max_steps: int, composites: bool, built: list[Subgraph]
    ) -> None:
        self.source = source.subgraphs
        self.max_steps = max_steps
        self.composites = composites
        self.built = built
        self.initializers: dict[int, int] = {}
        self.evaluator = Evaluator()
        # Converters declare a tensor whose rank they do not know as a scalar. These still are.
        self.unranked: set[Tensor] = set()
        self.depth = self.visited = self.unrolled_ops = self.unrolled_weights = 0


class _Walk:
    """Builds one subgraph."""

    def __init__(self, shared: _Shared) -> None:
        self.shared = shared
        self.ops: list[Op] = []
        self.lists: Lists | None = None  # set inside a loop

    def build(
        self, source: Subgraph, inputs: list[Tensor], values: list[Tensor], is_entry: bool = False
    ) -> Subgraph:
        """`values` stand for the source's inputs: those in `inputs`, and constants."""
        results = self._inline(source, values, None if is_entry else "")
        own = {tensor for op in self.ops for tensor in op.outputs} - source.producers().keys()
        outputs: dict[Tensor, Tensor] = {}
        for old, new in zip(source.outputs, results, strict=True):
            if old not in outputs:
                kept = new is old or old in source.inputs or new in own
                outputs[old] = new if kept else self._copy(new, old.name)
                if new in own:
                    own.remove(new)
                    new.name = old.name
        subgraph = Subgraph(inputs, [outputs[t] for t in source.outputs], self.ops, source.name)
        prune(subgraph)
        return subgraph

    def _copy(self, tensor: Tensor, name: str) -> Tensor:
        """An output needs a tensor of its own, with an op that writes it."""
        if tensor.dtype == "resource":
            return tensor
        copy = Tensor(name, tensor.shape, tensor.dtype, open_shape=tensor.open_shape)
        self.ops += identity(tensor, copy)
        return copy

    def _inline(self, source: Subgraph, values: list[Tensor], suffix: str | None) -> list[Tensor]:
        """With no suffix, the source's own tensors serve wherever they still fit."""
        shared = self.shared
        shared.depth += 1
        shared.visited += len(source.ops) + 1
        if shared.depth > MAX_CALL_DEPTH or shared.visited > 2 * MAX_TENSORS:
            raise InputError(
                "too_large",
                f"The model's subgraphs call each other over {MAX_CALL_DEPTH} deep, or add up to "
                f"over {2 * MAX_TENSORS:,} ops. Export it without recursion.",
            )
        if len(values) != len(source.inputs):
            raise _misfit(source)
        known = dict(zip(source.inputs, values, strict=True))
        for old in source.ops:
            op = replace(old, inputs=[t and known.get(t, t) for t in old.inputs])
            op.outputs = [t if suffix is None else _renamed(t, suffix) for t in old.outputs]
            if self.lists:
                op.origin = old.layer
                for new, tensor in zip(op.outputs, old.outputs, strict=True):
                    new.step_of = tensor
            results = self._called(op, suffix or "") if op.callees else self._add(op)
            if len(results) != len(old.outputs):
                raise _misfit(source)
            known |= zip(old.outputs, results, strict=True)
        shared.depth -= 1
        return [known.get(tensor, tensor) for tensor in source.outputs]

    def _add(self, op: Op) -> list[Tensor]:
        if self.lists and op.kind in _LIST_OPS and (result := self.lists.access(op)):
            return [result]
        if op.custom_code or not self.shared.unranked.isdisjoint(op.operands):
            self.shared.unranked.update(tensor for tensor in op.outputs if not tensor.shape)
        elif not any(tensor.open_shape for tensor in op.operands):
            op.outputs = self._sized(op)
            if not any(t.open_shape for t in op.outputs) and (results := self._folded(op)):
                return results
        self.ops.append(op)
        return op.outputs

    def _sized(self, op: Op) -> list[Tensor]:
        """The results of an op whose operands all have fixed shapes."""
        if all(tensor.shape and not tensor.open_shape for tensor in op.outputs):
            return op.outputs
        try:
            shapes = result_shapes(op)
        except (ValueError, LookupError, ZeroDivisionError):  # LiteRT will say why they do not fit
            shapes = None
        if not definition(op).shape and not any(t.dtype in OPAQUE_TYPES for t in op.operands):
            shapes = self.shared.evaluator.shapes(op)
        if shapes is None or min(min(shape, default=0) for shape in shapes) < 0:
            return op.outputs
        pairs = zip(op.outputs, shapes, strict=True)
        return [
            t
            if (t.shape, t.open_shape) == (shape, None)
            else replace(t, shape=shape, open_shape=None)
            for t, shape in pairs
        ]

    def _folded(self, op: Op) -> list[Tensor] | None:
        if not op.operands or not op.outputs:
            return None
        first = op.input(0) if op.inputs[0] else op.operands[0]
        if op.kind in ("SHAPE", "RANK") and first.shape:
            sizes = first.shape if op.kind == "SHAPE" else len(first.shape)
            return [Tensor.constant(op.name, sizes, op.output.dtype)]
        if has_role(op, "reshape") and first.shape == op.output.shape and first.shape:
            return [first]
        tensors = (*op.operands, *op.outputs)
        if (
            not all(tensor.is_constant for tensor in op.operands)
            or has_role(op, "impure")
            or any(t.grid or t.trained or t.sparsity or t.is_variable for t in tensors)
            or any(t.dtype in OPAQUE_TYPES for t in tensors)
            or sum(t.size for t in op.outputs) > sum(t.size for t in op.operands) + MAX_GROWTH
        ):
            return None
        values = self.shared.evaluator.values(op)
        if values is None or not all(array.size for array in values):
            return None
        pairs = zip(op.outputs, values, strict=True)
        return [Tensor.constant(tensor.name, array, tensor.dtype) for tensor, array in pairs]

    def _called(self, op: Op, suffix: str) -> list[Tensor]:
        callees = [self.shared.source[index] for index in op.callees]
        if has_role(op, "composite") and not (self.shared.composites and has_kernel(op, *callees)):
            return self._inline(callees[0], op.operands, f"{suffix}/{len(self.ops)}")
        if has_role(op, "branch") and op.input(0).is_constant:
            return self._inline(callees[not op.input(0).values.all()], op.operands[1:], suffix)
        if has_role(op, "loop") and (steps := self._most_steps(op, callees[1])):
            results = self._unrolled(*callees, values=op.operands, suffix=suffix, steps=steps)
            if results is not None:
                return results
        return self._kept(op, callees)

    def _most_steps(self, loop: Op, body: Subgraph) -> int:
        """Where the converter left a body's shapes out, only unrolling tells them."""
        pairs = zip(loop.operands, body.inputs, strict=False)
        unranked = any(outer.shape and not inner.shape for outer, inner in pairs)
        return self.shared.max_steps or MAX_UNROLLED_STEPS * unranked

    def _unrolled(
        self, *loop: Subgraph, values: list[Tensor], suffix: str, steps: int
    ) -> list[Tensor] | None:
        """The loop's results, or None with nothing changed if it has to stay a loop."""
        condition, body = loop
        shared, outer = self.shared, self.lists
        before = len(self.ops), len(shared.built), shared.unrolled_ops, shared.unrolled_weights
        self.lists = Lists(self.ops)
        try:
            for step in range(steps + 1):
                (goes_on,) = self._inline(condition, values, f"{suffix}@{step}")
                if not goes_on.is_constant:
                    break
                if not goes_on.values.all():
                    return values
                start = len(self.ops)
                values = self._inline(body, values, f"{suffix}@{step}")
                added = self.ops[start:]
                shared.unrolled_ops += len(added)
                shared.unrolled_weights += sum(o.input(1).size for o in added if constant_filter(o))
                if (
                    shared.unrolled_ops > MAX_UNROLLED_OPS
                    or shared.unrolled_weights > MAX_UNROLLED_WEIGHTS
                ):
                    break
        finally:
            self.lists = outer
        del self.ops[before[0] :], shared.built[before[1] :]
        shared.unrolled_ops, shared.unrolled_weights = before[2:]
        return None

    def _kept(self, op: Op, callees: list[Subgraph]) -> list[Tensor]:
        """Give the op subgraphs of its own. Constants move in, where they can serve as weights."""
        shared = self.shared
        if has_role(op, "initializer") and op.callees[0] in shared.initializers:
            self.ops.append(replace(op, callees=(shared.initializers[op.callees[0]],)))
            return []
        skipped = has_role(op, "branch")
        passed, moved = op.operands[skipped:], set()
        if has_role(op, "loop", "branch"):
            for callee in callees:
                if len(callee.inputs) != len(passed):
                    raise _misfit(callee)
            moved = {place for place, t in enumerate(passed) if t.is_constant and t.is_float}
        if has_role(op, "loop"):
            ends = enumerate(zip(callees[1].inputs, callees[1].outputs, strict=False))
            moved &= {place for place, (before, after) in ends if before is after}

        def staying(tensors: list[Tensor]) -> list[Tensor]:
            return [tensor for place, tensor in enumerate(tensors) if place not in moved]

        indices = []
        for callee in callees:
            values = [passed[p] if p in moved else replace(t) for p, t in enumerate(callee.inputs)]
            shared.unranked.update(
                t for t, outer in zip(values, passed, strict=False) if outer.shape and not t.shape
            )
            built = _Walk(shared).build(callee, staying(values), values)
            if has_role(op, "loop") and callee is callees[1]:
                built.outputs = staying(built.outputs)
            indices.append(len(shared.built))
            shared.built.append(built)
        if has_role(op, "initializer"):
            shared.initializers[op.callees[0]] = indices[0]
        kept = replace(op, callees=tuple(indices))
        kept.inputs = [*op.inputs[:skipped], *staying(passed)]
        self.ops.append(kept)
        if any(
            not t.shape and t in shared.unranked for i in indices for t in shared.built[i].outputs
        ):
            shared.unranked.update(tensor for tensor in op.outputs if not tensor.shape)
        if not has_role(op, "loop"):
            return op.outputs
        kept.outputs = staying(op.outputs)
        return [passed[place] if place in moved else t for place, t in enumerate(op.outputs)]


def _renamed(tensor: Tensor, suffix: str) -> Tensor:
    """Converters list every op that they fused in a name, which is too long to repeat."""
    return replace(tensor, name=tensor.name.partition(";")[0] + suffix if suffix else tensor.name)


def _misfit(subgraph: Subgraph) -> InputError:
    return InputError(
        "bad_model",
        f"A call at subgraph '{subgraph.name}' has the wrong number of tensors, so the file is "
        "damaged. Export it again.",
    )
