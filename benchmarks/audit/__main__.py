"""Runs the audit, or the part of it that the results folder still lacks.

python -m benchmarks.audit WORK --corpus PREPARED [--model NAME ...] [--recipe NAME ...]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from benchmarks.audit.catalogue import CATALOGUE, DEVELOPMENT, HELD_BACK
from benchmarks.audit.sources import CORPUS
from benchmarks.audit.subject import Subject
from benchmarks.audit.summary import Trials, described, promises
from benchmarks.audit.trials import RECIPES, Trial, peer_bytes, trial

GROUPS = {"all": CATALOGUE, "development": DEVELOPMENT, "held-back": HELD_BACK}


def main() -> None:
    parser = argparse.ArgumentParser(description="Check verdicts against published models' tasks.")
    parser.add_argument("work", type=Path, help="keeps the sources, models and samples")
    parser.add_argument("--corpus", type=Path, help="prepared by benchmarks.cases; needed once")
    parser.add_argument("--model", nargs="+", choices=[*GROUPS, *CATALOGUE], default=["all"])
    parser.add_argument("--recipe", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--results", default="results", help="a folder in WORK; a new one reruns")
    options = parser.parse_args()
    work = options.work.resolve()
    results, corpus = work / options.results, CORPUS.folder(work / "sources")
    for folder in (results, corpus.parent):
        folder.mkdir(parents=True, exist_ok=True)
    if not corpus.exists():
        if not options.corpus:
            parser.error("give --corpus on the first run")
        corpus.symlink_to(options.corpus.resolve())
    trials: Trials = {}
    peers = {}
    for name in (name for given in options.model for name in GROUPS.get(given, [given])):
        subject = Subject(work, name)
        subject.prepare()
        peers[name] = peer_bytes(subject)
        for recipe in options.recipe:
            trials[name, recipe] = trial(subject, recipe, results)
            print(f"{name} {recipe}: {_progress(trials[name, recipe], peers[name])}", flush=True)
    print("", *_table(trials, peers, options.recipe), "", *promises(trials, peers), sep="\n")


def _progress(made: Trial, peer: int | None) -> str:
    if not made.losses:
        return described(made)
    claimed = "" if made.claimed_loss is None else f" (reported {made.claimed_loss:.1f})"
    size = f"{made.bytes / peer:.2f} of the peer" if peer else f"{made.bytes} bytes"
    text = f"{described(made)} of {made.worst.measure}{claimed}, {size}, {made.seconds:.0f} s"
    if made.remedied:
        text += f"\n    {json.dumps(made.remedy)[:100]} gives {_progress(made.remedied, peer)}"
    return text


def _table(trials: Trials, peers: dict[str, int | None], recipes: list[str]) -> list[str]:
    rows = [["model", "kind", *recipes, "default's size over the peer's"]]
    rows.append(["---"] * len(rows[0]))
    for name, peer in peers.items():
        default = trials.get((name, "default"))
        size = f"{default.bytes / peer:.2f}" if default and peer else ""
        cells = (described(trials[name, recipe]).partition(":")[0] for recipe in recipes)
        rows.append([name, CATALOGUE[name].kind, *cells, size])
    return [f"| {' | '.join(row)} |" for row in rows]


if __name__ == "__main__":
    main()
