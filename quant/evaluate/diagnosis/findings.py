"""The last step of a report: findings in the order of what to do first, in short words."""

from __future__ import annotations

import re
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from quant.api.names import short_names
from quant.api.recipe import Recipe, changed
from quant.api.report import Finding
from quant.evaluate.diagnosis.remedies import Remedy

_SEVERITIES = ("error", "warning", "info")
# No precision makes up for these, so they come before any layer's share of the error.
_ROOT_CAUSES = ("mask_constant", "eval_out_of_range")


def explained(
    findings: list[Finding],
    causes: list[Finding],
    remedy: Remedy,
    names: Iterable[str],
    asked: Recipe,
) -> list[Finding]:
    """`remedy` is for a degraded result, unless a finding names a deeper cause."""
    first = [finding for finding in findings if _is_root(finding) or finding.code == "fixed_range"]
    others = [finding for finding in findings if finding not in first]
    failures = [finding for finding in others if finding.code == "degraded"]
    others = [finding for finding in others if finding.code != "degraded"]
    findings = by_severity([*failures, *first, *causes, *others])
    if root := next(filter(_is_root, findings), None):
        remedy = Remedy(root.remedy, root.recipe_change)
    for place, finding in enumerate(f for f in findings if f.code == "degraded"):
        finding.remedy = "The same remedy applies." if place else remedy.text
        finding.recipe_change = None if place else remedy.change
    labels, fields = short_names(names), msgspec.json.decode(msgspec.json.encode(asked))
    return [_shortened(_without_idle_change(finding, fields), labels) for finding in findings]


def by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))


def _is_root(finding: Finding) -> bool:
    return finding.code in _ROOT_CAUSES and finding.severity != "info"


def _without_idle_change(finding: Finding, fields: dict[str, object]) -> Finding:
    if finding.recipe_change and changed(fields, finding.recipe_change) == fields:
        return replace(finding, recipe_change=None)
    return finding


def _shortened(finding: Finding, labels: dict[str, str]) -> Finding:
    """`tensor` keeps the whole name, which is what an override must match."""
    texts = finding.message, finding.remedy
    named = [name for name in labels if any(name in text for text in texts)]
    if not named:
        return finding
    pattern = re.compile("|".join(map(re.escape, sorted(named, key=len, reverse=True))))
    message, remedy = (pattern.sub(lambda found: labels[found[0]], text) for text in texts)
    return replace(finding, message=message, remedy=remedy)
