import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, insert, select, update

from service import leases
from service.storage.tables import ChunkRow, JobRow
from tests.stacks import LocalCaller, new_key


@pytest.fixture
def job_id(local, case):
    return local.submit(local.upload_case(*case))


def outlive_lease(stack):
    with stack.write() as session:
        session.execute(update(JobRow).values(lease_until=0))
    leases.expire(stack, JobRow)


def write_chunk(stack, claimed):
    with leases.holding(stack, claimed) as (session, row):
        chunk = {"job_id": row.id, "artifact": "model", "position": 0, "data": b"half"}
        session.execute(insert(ChunkRow), [chunk])


def chunks(stack):
    with stack.database.read() as session:
        return session.scalar(select(func.count()).select_from(ChunkRow))


def test_each_job_is_claimed_once_oldest_first(stack, local, case):
    body = local.upload_case(*case)
    ids = [local.submit(body) for _ in range(8)]
    assert leases.claim(stack, JobRow).id == ids[0]
    with ThreadPoolExecutor(6) as pool:
        claims = pool.map(lambda _: leases.claim(stack, JobRow), range(12))
    assert sorted(row.id for row in claims if row) == ids[1:]


def test_a_worker_that_lost_its_lease_can_write_nothing(stack, local, job_id):
    stale = leases.claim(stack, JobRow)
    write_chunk(stack, stale)
    leases.expire(stack, JobRow)
    assert (local.job(job_id)["status"], chunks(stack)) == ("running", 1)
    outlive_lease(stack)
    assert (local.job(job_id)["status"], chunks(stack)) == ("queued", 0)
    fresh = leases.claim(stack, JobRow)
    with pytest.raises(leases.LeaseLost):
        write_chunk(stack, stale)
    write_chunk(stack, fresh)
    local.post(f"/v1/jobs/{job_id}/cancel")
    with pytest.raises(leases.LeaseLost):
        write_chunk(stack, fresh)
    assert chunks(stack) == 0


def test_a_job_that_keeps_killing_its_worker_fails_with_the_reason(stack, local, job_id):
    while leases.claim(stack, JobRow):
        outlive_lease(stack)
    job = local.job(job_id)
    assert (job["status"], job["attempts"], job["error"]["code"]) == ("failed", 5, "worker_lost")
    assert 'fewbits_job_failures_total{code="worker_lost"} 1.0' in local.get("/metrics").text


def test_projects_take_turns(stack, case):
    def queue(project, count):
        api = LocalCaller(stack)
        api.headers["authorization"] = f"Bearer {new_key(stack.database, project)}"
        body = api.upload_case(*case)
        for _ in range(count):
            api.submit(body)

    def run_one():
        time.sleep(0.002)  # SQLite's clock counts milliseconds
        with leases.holding(stack, leases.claim(stack, JobRow)) as (session, row):
            leases.end(session, row, "cancelled")
        return row.project_id

    queue("b", 5)
    assert run_one() == "b"
    queue("c", 3)
    queue("a", 1)
    assert [run_one() for _ in range(3)] == ["c", "a", "b"]
    assert leases.claim(stack, JobRow).project_id == "c"
    assert [run_one() for _ in range(4)] == ["b", "b", "b", "c"]  # while c's long job runs
