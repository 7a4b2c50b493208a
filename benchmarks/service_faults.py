"""Runs jobs while processes are killed, and checks that each ends once, with the same bytes.

python -m benchmarks.service_faults [--jobs 200] [--stack sqlite postgres]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import hashlib
import itertools
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import psutil
import tenacity
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.service_stacks import add_stack_argument, backing
from testkit.builder import write_case
from testkit.caller import Caller
from testkit.servers import Service, Worker

RECIPES = [
    {"scheme": "w8a8", "effort": "fast"},
    {"scheme": "w8a8", "effort": "balanced"},
    {"scheme": "w8a16", "effort": "fast"},
    {"scheme": "dynamic"},
]
# Short leases keep the run short, and no job here is to blame for its worker's death.
SETTINGS = {"lease_seconds": 3, "max_attempts": 100}
CLIENTS = 6


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(httpx2.TransportError), wait=tenacity.wait_fixed(0.1)
)
def persist(call: Callable[[], Any]) -> Any:
    """Repeat a call that met a dead API. An error status is not forgiven."""
    return call()


def quantize(api: Any, body: dict[str, Any], key: str) -> str:
    """The SHA-256 of the downloaded result, or the status of a job that has none."""
    job_id = persist(lambda: api.submit(body, headers={"Idempotency-Key": key}))
    while (job := persist(lambda: api.job(job_id, wait=30)))["finished_at"] is None:
        pass
    if job["status"] != "succeeded":
        return f"{job['status']}: {job['error']}"
    return hashlib.sha256(persist(lambda: api.get(f"/v1/jobs/{job_id}/model")).content).hexdigest()


def restart(server: Any) -> bool:
    server.stop(signal.SIGKILL)
    server.start()
    return True


def kill_a_job(workers: list[Any]) -> bool:
    for _ in range(200):
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                for launcher in psutil.Process(worker.process.pid).children():
                    for job in launcher.children():
                        job.kill()
                        return True
        time.sleep(0.01)
    return False


def disturb(
    faults: dict[str, Callable[[], bool]], pause: float, done: threading.Event
) -> collections.Counter[str]:
    made: collections.Counter[str] = collections.Counter()
    for name, fault in itertools.cycle(faults.items()):
        if done.wait(random.uniform(0, 2 * pause)):
            break
        made[name] += fault()
    return made


def run(stack: str, jobs: int, pause: float) -> bool:
    with backing(stack) as (folder, settings, redis), contextlib.ExitStack() as running:
        start = running.enter_context
        service = start(Service(folder / "api", workers=0 if redis else 2, **settings, **SETTINGS))
        workers = [service]
        faults: dict[str, Callable[[], bool]] = {
            "job process killed": lambda: kill_a_job(workers),
            "API killed" if redis else "API, worker and broker killed": lambda: restart(service),
        }
        if redis:
            workers = [start(Worker(folder / name, **settings, **SETTINGS)) for name in "ab"]
            faults["broker emptied"] = lambda: redis.empty() or True
            faults["worker killed"] = lambda: restart(random.choice(workers))
            faults["broker killed"] = lambda: restart(redis)
        api = start(Caller(service.url))
        case = api.upload_case(*write_case(folder))
        bodies = [case | {"recipe": recipe} for recipe in RECIPES]
        expected = [quantize(api, body, f"calm {n}") for n, body in enumerate(bodies)]

        def is_same(n: int) -> bool:
            digest: str = quantize(api, bodies[n % len(bodies)], str(n))
            return ":" not in digest and digest == expected[n % len(bodies)]

        began, done = time.monotonic(), threading.Event()
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            disturbing = pool.submit(disturb, faults, pause, done)
            try:
                same = sum(pool.map(is_same, range(jobs)))
            finally:
                done.set()
        families = text_string_to_metric_families(api.get("/metrics").text)
        counts = {f.name: sum(sample.value for sample in f.samples) for f in families}
        stored = sum(api.get("/v1/summary").json()["jobs"].values()) - len(bodies)
    endings = int(counts["fewbits_jobs_ended"]) - len(bodies)
    print(f"{stack}: {jobs} jobs in {time.monotonic() - began:.0f} s; {dict(disturbing.result())}")
    print(f"  {counts['fewbits_job_retries']:.0f} attempts were cut short and made again")
    print(f"  {stored} stored, {endings} endings, {same} with the undisturbed run's bytes")
    return bool(stored == endings == same == jobs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--pause", type=float, default=1, help="mean seconds between faults")
    add_stack_argument(parser)
    args = parser.parse_args()
    passed = [run(stack, args.jobs, args.pause) for stack in args.stack]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
