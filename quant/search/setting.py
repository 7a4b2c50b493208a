"""Puts together what a search works with: the samples, the reference and the quantizer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from quant.analysis.store import StatisticsCache
from quant.api.recipe import Recipe
from quant.api.requests import Quantize
from quant.backends.litert.runtime import RunError
from quant.data.workload import HELD_SHARE, Calls, Workload, open_workload
from quant.evaluate.reference import Reference, source_does_not_run
from quant.evaluate.survey import survey
from quant.ir.graph import Model, Source
from quant.language.calls import driven_calls, first_calls
from quant.language.model import LanguageModel
from quant.language.reference import reference_for, signature_tasks
from quant.language.workload import WorkloadMaker
from quant.methods.region import is_heavy
from quant.search.attempts import Attempts
from quant.search.lean import LeanAttempts, LeanQuantizer
from quant.search.quantizer import Quantizer, needs_ranges, uses_data
from quant.system.stages import Stages

if TYPE_CHECKING:
    from quant.importers.bundle import Bundle


@dataclass
class Setting:
    """`model` is the source in its simplest form."""

    request: Quantize
    source: Source
    model: Model
    language: LanguageModel | None
    bundle: Bundle | None
    threads: int
    stages: Stages

    @contextmanager
    def attempts(self, recipe: Recipe) -> Iterator[Attempts]:
        request, language, rows = self.request, self.language, None
        with self.stages("load"):
            if language:
                maker = WorkloadMaker(language, recipe, self.bundle, self.threads, self.stages)
                rows = maker.workload(request.data, request.eval_data)
            held_share = HELD_SHARE if uses_data(self.model, recipe) else 0
            workload = rows or open_workload(
                self.model, recipe, request.data, request.eval_data, held_share
            )
        lean = not needs_ranges(recipe) and bool(rows or is_heavy(self.model))
        driven = language if language and rows and language.ends.has_cache else None
        with reference_for(self.source, driven, self.threads) as reference:
            if not driven:
                with self.stages("calibrate"):
                    workload = survey(reference, self.model, workload, recipe)
            quantizer = self._quantizer(recipe, workload, reference, driven, lean)
            with (LeanAttempts if lean else Attempts)(quantizer, reference, workload) as attempts:
                if driven:
                    attempts.inputs = first_calls(self.model, workload.check[driven.key])
                yield attempts

    def _quantizer(
        self,
        recipe: Recipe,
        workload: Workload,
        reference: Reference,
        driven: LanguageModel | None,
        lean: bool,
    ) -> Quantizer:
        request, cache, tasks = self.request, None, reference.tasks
        fit: Calls = workload.fit
        if request.cache_dir and request.data and not any(t.states for t in tasks.values()):
            paths = [Path(request.model), Path(request.data)]
            cache = StatisticsCache(Path(request.cache_dir), paths, recipe)
        if driven:
            tasks = signature_tasks(self.model)
            if fit and not lean:
                fit = driven_calls(driven, self.model, fit[driven.key])
            elif driven.obstacle:
                fit = {}
        kind = LeanQuantizer if lean else Quantizer
        try:
            quantizer = kind(self.model, recipe, fit, tasks, self.threads, self.stages, cache)
        except RunError as error:
            raise source_does_not_run(error) from None
        if driven and isinstance(quantizer, LeanQuantizer):
            quantizer.view, quantizer.obstacle = driven.view, driven.obstacle
        if quantizer.target.is_device:
            from quant.check import admit

            admit.refuse_early(quantizer.model, recipe)
        return quantizer
