"""Times status and list calls under polling, on an empty database and on a full one.

python -m benchmarks.service_load [--jobs 100000] [--clients 50] [--stack sqlite postgres]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import http.client
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sqlalchemy import insert, select

from benchmarks.service_stacks import add_stack_argument, backing
from service.storage.database import Database
from service.storage.tables import JobRow, new_id
from testkit.builder import write_case
from testkit.caller import Caller
from testkit.servers import Service

PAGE = 20
POLL_SECONDS = 0.25


def fill(database_url: str, like: str, jobs: int) -> list[str]:
    """Copy a finished job's row, one time in a hundred as failed. Artifacts are not copied."""
    database = Database(database_url)
    with database.read() as session:
        row = dict(session.execute(select(JobRow.__table__).filter_by(id=like)).one()._mapping)
    ids = [new_id("job") for _ in range(jobs)]
    for start in range(0, jobs, 5000):
        copies = [row | {"id": job_id} for job_id in ids[start : start + 5000]]
        for copy in copies[::100] if jobs > 2 * PAGE else copies[::2]:
            copy["status"] = "failed"
        with database.write() as session:
            session.execute(insert(JobRow), copies)
    database.engine.dispose()
    return ids


def measure(
    service: Any, body: dict[str, Any], ids: list[str], clients: int, seconds: float
) -> tuple[dict[str, list[float]], int]:
    """Each call's times, and the number of answers that were not 200, while jobs run."""
    calls = {
        "status": "/v1/jobs/{id}",
        "list": f"/v1/jobs?limit={PAGE}",
        "list, deep page": f"/v1/jobs?limit={PAGE}&cursor={{id}}",
        "list by status": f"/v1/jobs?limit={PAGE}&status=failed",
        "list by model": f"/v1/jobs?limit={PAGE}&model_id={body['model_id']}",
    }
    times: dict[str, list[float]] = collections.defaultdict(list)
    done = threading.Event()

    def poll(seed: int) -> int:
        # http.client, because fifty clients share this machine with the service.
        choices, refused = random.Random(seed), 0
        with contextlib.closing(http.client.HTTPConnection(f"127.0.0.1:{service.port}")) as server:
            while not done.wait(choices.uniform(0, 2 * POLL_SECONDS)):
                name = choices.choices(list(calls), [6, 1, 1, 1, 1])[0]
                path = calls[name].format(id=ids[choices.randrange(PAGE, len(ids))])
                began = time.perf_counter()
                server.request("GET", path)
                (response := server.getresponse()).read()
                times[name].append(time.perf_counter() - began)
                refused += response.status != 200
        return refused

    with ThreadPoolExecutor(clients) as pool, Caller(service.url) as api:
        refusals, deadline = pool.map(poll, range(clients)), time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                api.finish(body)
        finally:
            done.set()
    return dict(sorted(times.items())), sum(refusals)


def run(stack: str, jobs: int, clients: int, seconds: float) -> bool:
    with backing(stack) as (folder, settings, _), Service(folder, cores=1, **settings) as service:
        with Caller(service.url) as api:
            body = api.upload_case(*write_case(folder, samples=2000))
            like = api.finish(body)["id"]
        # "Empty" is just enough to fill a page, so that both runs send answers of one size.
        few = fill(settings["database_url"], like, 2 * PAGE)
        empty, refused = measure(service, body, few, clients, seconds)
        many = fill(settings["database_url"], like, jobs)
        full, refused_later = measure(service, body, many, clients, seconds)
    print(f"{stack}: {clients} clients, {refused + refused_later} answers other than 200")
    print(f"  {'median (95%) in ms':20}{'empty':>16}{f'{jobs} jobs':>16}  ratio")
    ratios = []
    for name in empty:
        ratios.append(statistics.median(full[name]) / statistics.median(empty[name]))
        print(f"  {name:20}{_spread(empty[name]):>16}{_spread(full[name]):>16}  {ratios[-1]:.2f}")
    return max(ratios) <= 2 and not refused + refused_later


def _spread(times: list[float]) -> str:
    return (
        f"{statistics.median(times) * 1e3:.1f} ({statistics.quantiles(times, n=20)[-1] * 1e3:.1f})"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=12)
    add_stack_argument(parser)
    args = parser.parse_args()
    passed = [run(stack, args.jobs, args.clients, args.seconds) for stack in args.stack]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
