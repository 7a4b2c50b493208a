"""For the operator's tools: health, readiness and metrics."""

import prometheus_client
from fastapi import APIRouter, Response
from sqlalchemy import select

from service.api.callers import Project
from service.api.http import TheStack, json_response
from service.api.openapi import operation
from service.metrics import DatabaseCollector
from service.schemas import Health

router = APIRouter(tags=["operations"])


@router.get("/healthz", **operation("Check that this process answers", Health, common=()))
async def check_health() -> Response:
    return json_response(Health("ok"))


@router.get(
    "/readyz",
    **operation(
        "Check that it can take work", Health, "storage_unavailable", "disk_full", common=()
    ),
)
def check_readiness(stack: TheStack) -> Response:
    """It needs the database, the uploads and room on disk. With no broker, jobs start late."""
    with stack.database.read() as session:
        session.execute(select(1))
    stack.require_room()
    stack.blobs.check()
    return json_response(Health("ok"))


@router.get("/metrics", **operation("Get metrics for Prometheus", "text/plain"))
def get_metrics(stack: TheStack, _: Project) -> Response:
    """Counts and times over all projects, with no names in them. Any key may read them."""
    with stack.database.read() as session:
        text = prometheus_client.generate_latest(DatabaseCollector(session))
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
