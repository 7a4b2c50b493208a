"""Measures the API's memory, and the time of status calls, during one large upload.

python -m benchmarks.service_upload [--megabytes 2048] [--stack sqlite postgres]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.service_stacks import add_stack_argument, backing
from testkit.builder import write_case
from testkit.caller import Caller
from testkit.servers import Service


def run(stack: str, megabytes: int) -> bool:
    with (
        backing(stack) as (folder, settings, _),
        Service(folder, workers=0, **settings) as service,
        Caller(service.url) as api,
        Caller(service.url) as uploader,
        ThreadPoolExecutor(1) as pool,
    ):
        job_id = api.submit(api.upload_case(*write_case(folder)))
        np.lib.format.open_memmap(folder / "large.npy", "w+", np.uint8, (megabytes, 1 << 20))
        process = psutil.Process(service.process.pid)
        before = peak = process.memory_info().rss
        polls, began = [], time.perf_counter()
        with (folder / "large.npy").open("rb") as file:
            upload = pool.submit(uploader.post, "/v1/datasets", files={"file": file})
            while not upload.done():
                asked = time.perf_counter()
                api.job(job_id)
                polls.append(time.perf_counter() - asked)
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.01)
        seconds, stored = time.perf_counter() - began, upload.result().raise_for_status().json()
    added = (peak - before) / 1e6
    print(f"{stack}: {stored['bytes'] / 1e6:.0f} MB in {seconds:.1f} s; memory +{added:.0f} MB")
    median, longest = statistics.median(polls) * 1e3, max(polls) * 1e3
    print(
        f"  {len(polls)} status calls meanwhile: median {median:.1f} ms, longest {longest:.0f} ms"
    )
    return added < 100


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2048)
    add_stack_argument(parser)
    args = parser.parse_args()
    passed = [run(stack, args.megabytes) for stack in args.stack]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
