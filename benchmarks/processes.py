"""Times a whole process, and finds the peak memory of its tree. Linux only."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

FEWBITS = str(Path(sys.executable).with_name("fewbits"))
REPOSITORY = Path(__file__).parent.parent
SAMPLING_SECONDS = 0.01


class Failure(Exception):
    """A tool gave no result. The text is the last line that it wrote."""

    def __init__(self, said: str, status: int = 1) -> None:
        super().__init__(said.strip().rpartition("\n")[2][:300] or f"exit status {status}")
        self.status = status


@dataclass
class Cost:
    seconds: float = 0.0
    peak_mb: float = 0.0


def run(command: Sequence[object], fine: Sequence[int] = (0,)) -> Cost:
    """`fine` lists the exit statuses that are no failure."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=REPOSITORY)
        with watching(process.pid, start) as cost:
            process.wait()
        if process.returncode not in fine:
            log.seek(0)
            raise Failure(log.read(), process.returncode)
    return cost


@contextmanager
def watching(pid: int, start: float) -> Iterator[Cost]:
    """Memory is the resident sizes of a process and its descendants, summed at each look.

    Pages that they share count once for each, which is to the cost of a tool with children.
    """
    cost, done = Cost(), threading.Event()

    def look() -> None:
        while True:
            sizes = list(_resident_kb(pid))
            # The kernel's own mark catches a peak between looks, where there is one process.
            peak = max(sum(now for now, _ in sizes), sizes[0][1] if len(sizes) == 1 else 0)
            cost.peak_mb = max(cost.peak_mb, peak * 1024 / 1e6)
            if done.wait(SAMPLING_SECONDS):
                return

    watcher = threading.Thread(target=look)
    watcher.start()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - start
        done.set()
        watcher.join()


def _resident_kb(pid: int) -> Iterator[tuple[int, int]]:
    """The present and the highest size of each process in a tree."""
    with suppress(OSError):  # it has just ended
        status = Path(f"/proc/{pid}/status").read_text()
        if sizes := re.search(r"VmHWM:\s+(\d+) kB\s+VmRSS:\s+(\d+)", status):
            yield int(sizes[2]), int(sizes[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                for child in children.read_text().split():
                    yield from _resident_kb(int(child))


def median(costs: Sequence[Cost]) -> Cost:
    return sorted(costs, key=lambda cost: cost.seconds)[(len(costs) - 1) // 2]
