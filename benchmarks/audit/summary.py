"""Holds the trials to the audit's promises."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from benchmarks.audit.trials import Trial

OK_POINTS = 2  # the most that an `ok` file may lose
KEPT_POINTS = 1  # a file that loses less has kept its task
PEER_RATIO = 1.25  # the default's size, at most, over a peer's int8 file

Trials = dict[tuple[str, str], Trial]  # by model and recipe


def described(trial: Trial) -> str:
    if not trial.losses:
        return f"refused: {trial.refusal}"
    return f"{trial.verdict}, {trial.worst.lost:z.1f} ± {trial.worst.error:.1f}"


def improved(trial: Trial) -> bool:
    """The remedy's file loses less, or is `ok` and has kept its task."""
    after = trial.remedied
    if not after or not after.losses or after.digest == trial.digest:
        return False
    kept = after.verdict == "ok" and not after.surely_lost(KEPT_POINTS)
    return kept or after.worst.lost < trial.worst.lost


def promises(trials: Trials, peers: dict[str, int | None]) -> Iterator[str]:
    """For each promise, how often it was broken, and where."""

    def line(fault: str, among: Trials, faulty: Iterable[tuple[str, str]]) -> str:
        names = [" ".join(key) for key in faulty]
        return f"- {fault}: {len(names)} of {len(among)}. {', '.join(names)}".rstrip()

    def having(verdict: str) -> Trials:
        return {key: trial for key, trial in trials.items() if trial.verdict == verdict}

    ok, degraded = having("ok"), having("degraded")
    defaults = {key: one for key, one in trials.items() if key[1] == "default" and one.losses}
    sized = {key: trial for key, trial in defaults.items() if peers[key[0]]}
    yield line("Refused", trials, having("refused"))
    yield line(
        f"`ok`, and lost over {OK_POINTS} points",
        ok,
        (key for key, trial in ok.items() if trial.surely_lost(OK_POINTS)),
    )
    yield line(
        f"`degraded`, and lost under {KEPT_POINTS} point",
        degraded,
        (key for key, trial in degraded.items() if trial.worst.lost < KEPT_POINTS),
    )
    yield line(
        f"Default lost over {KEPT_POINTS} point",
        defaults,
        (key for key, trial in defaults.items() if trial.surely_lost(KEPT_POINTS)),
    )
    yield line(
        f"Default over {PEER_RATIO} times the peer's size",
        sized,
        (key for key, trial in sized.items() if trial.bytes > PEER_RATIO * (peers[key[0]] or 0)),
    )
    yield line(
        "`degraded`, and no first remedy that improves it",
        degraded,
        (key for key, trial in degraded.items() if not improved(trial)),
    )
    yield line(
        "The first remedy gave the same bytes",
        degraded,
        (
            key
            for key, one in degraded.items()
            if one.remedied and one.remedied.digest == one.digest
        ),
    )
