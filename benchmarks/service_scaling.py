"""Times a batch of jobs on one worker and on two, each held to a core of its own. Linux only.

python -m benchmarks.service_scaling [--jobs 16] [--samples 400]
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from typing import Any

import psutil

from benchmarks.service_stacks import backing
from testkit.builder import Builder, write_case
from testkit.caller import Caller
from testkit.servers import Service, Worker


def convolutions() -> Any:
    net = Builder()
    x = net.input([1, 48, 48, 3])
    for _ in range(6):
        x = net.conv(x, 48, activation="RELU")
    return net.model(net.dense(net.mean(x, [1, 2]), 10))


def time_batch(api: Any, body: dict[str, Any], jobs: int) -> float:
    began = time.perf_counter()
    for job_id in [api.submit(body) for _ in range(jobs)]:
        if (job := api.job(job_id, wait=120))["status"] != "succeeded":
            sys.exit(f"A job is {job['status']}: {job['error']}")
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=16)
    parser.add_argument("--samples", type=int, default=400)
    args = parser.parse_args()
    seconds = []
    with backing("postgres") as (folder, settings, _), contextlib.ExitStack() as running:
        service = running.enter_context(Service(folder / "api", workers=0, **settings))
        api = running.enter_context(Caller(service.url))
        body = api.upload_case(*write_case(folder, convolutions(), args.samples))
        for core in psutil.Process().cpu_affinity()[:2]:
            worker = running.enter_context(Worker(folder / str(core), cores=1, **settings))
            process = psutil.Process(worker.process.pid)
            for member in (process, *process.children()):
                for thread in member.threads():
                    psutil.Process(thread.id).cpu_affinity([core])
            time_batch(api, body, 2)  # fills the worker's cache of uploads
            seconds.append(time_batch(api, body, args.jobs))
    one, two = seconds
    print(
        f"{args.jobs} jobs: one worker {one:.1f} s, two {two:.1f} s, {one / two:.2f} times as fast"
    )
    return 0 if one / two >= 1.7 else 1


if __name__ == "__main__":
    sys.exit(main())
