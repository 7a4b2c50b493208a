"""Prometheus metrics. They live in the database, so any API process reports the whole service."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select, text
from sqlalchemy.orm import Session

from service.schemas import ACTIVE
from service.storage.tables import JobRow, Now, TallyRow

BOUNDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)

# Metric -> its label and its help text.
COUNTERS = {
    "jobs_ended": ("status", "Jobs that have ended."),
    "job_failures": ("code", "Failed jobs, by error code."),
    "job_retries": ("cause", "Attempts after which a job was queued again."),
}
HISTOGRAMS = {
    "job_seconds": ("status", "Time from the start of a job's last attempt to its end."),
    "queue_seconds": ("status", "Time from a job's submission to the start of its last attempt."),
    "stage_seconds": ("stage", "Time in each stage of the engine, for succeeded jobs."),
}

_ADD = text(
    "INSERT INTO tallies (metric, label, bucket, events, seconds)"
    " VALUES (:metric, :label, :bucket, 1, :seconds)"
    " ON CONFLICT (metric, label, bucket)"
    " DO UPDATE SET events = tallies.events + 1, seconds = tallies.seconds + :seconds"
)


def tally(session: Session, events: Iterable[tuple[str, str, float]]) -> None:
    """Count events of (metric, label, seconds). Rows lock in sorted order, against deadlocks."""
    rows = [
        {
            "metric": name,
            "label": label,
            "bucket": bisect.bisect_left(BOUNDS, took),
            "seconds": took,
        }
        for name, label, took in sorted(events)
    ]
    if rows:
        session.execute(_ADD, rows)


def count_ending(session: Session, job: JobRow) -> None:
    events = [("jobs_ended", job.status, 0.0)]
    if job.error:
        events.append(("job_failures", job.error["code"], 0))
    if job.started_at and job.finished_at:
        events.append(("job_seconds", job.status, job.finished_at - job.started_at))
        events.append(("queue_seconds", job.status, job.started_at - job.created_at))
    tally(session, events)


class DatabaseCollector(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        tallies: dict[str, dict[str, list[TallyRow]]] = {}
        for row in self._session.scalars(select(TallyRow)):
            tallies.setdefault(row.metric, {}).setdefault(row.label, []).append(row)
        for name, (label, meaning) in COUNTERS.items():
            counter = CounterMetricFamily(f"fewbits_{name}", meaning, labels=[label])
            for value, rows in tallies.get(name, {}).items():
                counter.add_metric([value], sum(row.events for row in rows))
            yield counter
        for name, (label, meaning) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"fewbits_{name}", meaning, labels=[label])
            for value, rows in tallies.get(name, {}).items():
                counts = {row.bucket: row.events for row in rows}
                below = itertools.accumulate(counts.get(i, 0) for i in range(len(BOUNDS) + 1))
                buckets = list(zip([*map(str, BOUNDS), "+Inf"], below, strict=True))
                histogram.add_metric([value], buckets, sum(row.seconds for row in rows))
            yield histogram

    def _gauges(self) -> Iterator[Metric]:
        for status in ACTIVE:
            jobs = select(func.count(), Now() - func.min(JobRow.created_at))
            count, age = self._session.execute(jobs.where(JobRow.status == status)).one()
            yield GaugeMetricFamily(f"fewbits_jobs_{status}", f"Jobs now {status}.", count)
            meaning = f"Time since the submission of the oldest {status} job."
            yield GaugeMetricFamily(f"fewbits_oldest_{status}_job_seconds", meaning, age or 0)
