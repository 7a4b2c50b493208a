"""The rows that fit a language model and those that judge it: the user's, or its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quant.analysis.ranges import Ranges
from quant.api.recipe import Io, Recipe
from quant.api.report import Finding
from quant.backends.litert.runtime import Runner, scratch_file
from quant.backends.registry import BACKENDS
from quant.data.dataset import Dataset, open_dataset, unnumbered
from quant.data.samples import Samples
from quant.data.tokens import has_tokens, open_tokenizer, token_rows
from quant.data.workload import HELD_SHARE, Subset, Workload, split
from quant.evaluate.reference import run_source
from quant.ir.graph import Model
from quant.ir.grid import Array
from quant.language.model import MAX_ROW_LENGTH, LanguageModel
from quant.language.writing import is_causal, write_row
from quant.methods.gptq.effort import effort_of
from quant.passes.canonicalize import canonicalize
from quant.plan.lower import lower
from quant.plan.planner import make_plan
from quant.plan.precision import choose_precisions
from quant.system.stages import Stages

if TYPE_CHECKING:
    from quant.importers.bundle import Bundle

# In tokens. KL's standard error is about 5% of it at 2,048.
_MOST_HELD, _MOST_EVALUATED = 2048, 8192
_WRITTEN_LENGTH = 64
_WRITTEN_TO_JUDGE = 768
# Tokens that each follow from all before them. To fit, short phrases serve as well.
_JUDGED_PHRASE, _FITTED_PHRASE = 32, 6
_FEW_TOKENS = 2000


@dataclass
class WorkloadMaker:
    """Makes the workload of one job."""

    language: LanguageModel
    recipe: Recipe
    bundle: Bundle | None
    threads: int
    stages: Stages

    def workload(self, data: str | None, eval_data: str | None) -> Workload | None:
        """None if the data is made for each input, or there is none and the model cannot write."""
        language = self.language
        datasets = [
            open_dataset(Path(p), takes_text=True) if p else None for p in (data, eval_data)
        ]
        if not all(self._takes(dataset) for dataset in datasets if dataset):
            return None
        length, longest = language.fixed_length, min(language.slots, MAX_ROW_LENGTH)
        tokenizer = self.bundle.tokenizer() if self.bundle else None
        vocabulary, read = language.ends.vocabulary, list[Array | None]([None, None])
        for place, dataset in enumerate(datasets):
            if dataset:
                read[place] = rows = token_rows(dataset, length, longest, vocabulary, tokenizer)
                length = rows.shape[1]
        given, evaluated = read
        language.settle(length or min(_WRITTEN_LENGTH, longest), self.threads)
        found = self._written(judged=evaluated is None) if given is None else self._split(given)
        if evaluated is None:
            return found
        evaluation = {language.key: self._subset(evaluated).spread(self._count(_MOST_EVALUATED))}
        if found is None:
            return Workload(
                {}, evaluation, evaluation, evaluation, set(), set(), self._not_driven()
            )
        return replace(found, evaluation=evaluation)

    def _takes(self, dataset: Dataset) -> bool:
        """A plain model that is given its own mask too is fed exactly that."""
        scoring = self.language.ends.scoring
        whole = (
            1 < len(scoring.entry.input_names) <= len({unnumbered(p.name) for p in dataset.parts})
        )
        return has_tokens(dataset) and (bool(scoring.caches) or not whole)

    def _not_driven(self) -> list[Finding]:
        ends = self.language.ends
        driven = {ports.entry.key for ports in (ends.scoring, *ends.prefills)}
        return [_not_judged(e.key) for e in self.language.source.entries() if e.key not in driven]

    def _count(self, tokens: int) -> int:
        return -(-tokens // self.language.length)

    def _subset(self, rows: Array) -> Subset:
        return Subset(Samples(len(rows), lambda index: self.language.sample(rows[index])))

    def _workload(self, fit: Subset, held: Subset, findings: list[Finding]) -> Workload:
        key, findings = self.language.key, findings + self._not_driven()
        return Workload(
            {key: fit} if len(fit) else {}, {key: held}, {key: held}, {}, set(), set(), findings
        )

    def _split(self, rows: Array) -> Workload:
        share = min(HELD_SHARE, self._count(_MOST_HELD) / len(rows))
        findings = [_few_tokens(rows.size)] if rows.size < _FEW_TOKENS else []
        return self._workload(*split(self._subset(rows).samples, share, in_order=False), findings)

    def _written(self, judged: bool) -> Workload | None:
        """An 8-bit copy writes them, which is far faster and takes a quarter of the memory."""
        language, recipe = self.language, self.recipe
        length, vocabulary = language.length, language.ends.vocabulary
        if language.obstacle or length < 2:
            return None
        fits = recipe.effort != "fast" and recipe.scheme != "float16"
        tokens = (
            effort_of(recipe).tokens // 2 * fits
        )  # whatever the widths, which a goal may change
        held = self._count(_WRITTEN_TO_JUDGE) if judged else 2
        if not (judged or tokens):
            return None
        phrases = [_JUDGED_PHRASE] * held + [_FITTED_PHRASE] * self._count(tokens)
        writer = _in_8_bits(language.view(language.source))
        place = 0 if language.ends.has_cache else language.ends.scoring.logits or 0
        with self.stages("calibrate") as progress, scratch_file(writer) as path:
            runner = Runner(path, writer, 0, "xnnpack")
            del writer

            def score(ids: Array) -> Array:
                return np.asarray(
                    run_source(runner, language.sample(ids.astype(np.int32)))[place][0]
                )

            if not is_causal(score, length, vocabulary):
                return None
            write, rows = partial(write_row, score, length, vocabulary, self._start()), []
            for row in runner.map(
                lambda numbered: write(*numbered), enumerate(phrases), self.threads
            ):
                rows.append(row)
                progress(len(rows) / len(phrases))
        samples = self._subset(np.array(rows)).samples
        parts = Subset(samples, range(held, len(rows))), Subset(samples, range(held))
        return replace(self._workload(*parts, [_self_written()]), self_written=True)

    def _start(self) -> list[int]:
        start = self.bundle.start_token() if self.bundle else []
        if isinstance(start, str):
            tokenizer = self.bundle.tokenizer() if self.bundle and start else None
            start = (
                open_tokenizer(tokenizer).encode(start, add_special_tokens=False).ids
                if tokenizer
                else []
            )
        return [token for token in start[:1] if 0 <= token < self.language.ends.vocabulary]


def _in_8_bits(model: Model) -> Model:
    recipe = Recipe(scheme="dynamic", io=Io(input="float32", output="float32"))
    backend = BACKENDS[recipe.target]
    model, _ = canonicalize(model, recipe, has_data=False)
    return lower(
        model,
        make_plan(model, choose_precisions(model, recipe, backend), Ranges({}), recipe, backend),
    )


def _self_written() -> Finding:
    return Finding(
        code="self_written",
        severity="info",
        message="With no data, the model wrote its own samples.",
        remedy="Text like your users' gives a slightly better file, and figures that hold for it.",
    )


def _not_judged(key: str | None) -> Finding:
    return Finding(
        code="little_shown",
        severity="warning",
        message=f"Signature {key!r} does not take token ids, so it was run once and not judged.",
        remedy="Give evaluation data for each of its inputs to `fewbits compare`.",
    )


def _few_tokens(count: int) -> Finding:
    return Finding(
        code="few_samples",
        severity="warning",
        message=f"The data has only {count:,} tokens, which is little to fit on.",
        remedy="Give about 10,000. With no data at all, the model writes its own.",
    )
