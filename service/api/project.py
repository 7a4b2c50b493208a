"""About the caller's project: signing in, totals, limits and the webhook secret."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from quant.api.recipe import MAX_RECIPE_BYTES
from service import jobs, keys
from service.api import http
from service.api.callers import OfferedKey, Project, bad_key, identify
from service.api.http import TheStack, json_response
from service.api.openapi import operation
from service.schemas import ServiceLimits, Session, SignIn, Summary, WebhookSecret
from service.stack import Stack
from service.storage.tables import ProjectRow

router = APIRouter(prefix="/v1", tags=["project"])

COOKIE_SECONDS = 30 * 24 * 3600
MAX_SIGN_IN_BYTES = 4096
KEY_OPTIONAL: dict[str, Any] = {"openapi_extra": {"security": [{}]}}


def _session(request: Request, stack: Stack, key: str | None) -> Session:
    caller = identify(request, key)
    project = caller.project if caller else None
    with stack.database.read() as session:
        required = keys.keys_required(session)
    return Session(keys_required=required, signed_in=project is not None, project=project)


@router.get(
    "/session", **operation("Ask who I am", Session, common=("rate_limited",)) | KEY_OPTIONAL
)
def get_session(request: Request, stack: TheStack, key: OfferedKey) -> Response:
    """Answers 200 whether or not the caller is signed in."""
    return json_response(_session(request, stack, key))


@router.post("/session", **operation("Sign in", Session, "too_large", body=SignIn))
async def sign_in(request: Request, stack: TheStack) -> Response:
    """Keeps the key in a same-site, HTTP-only cookie, so that events and download links work."""
    key = (await http.read_json(request, SignIn, MAX_SIGN_IN_BYTES)).key.strip()
    session = await run_in_threadpool(_session, request, stack, key)
    if not session.signed_in:
        raise bad_key()
    response = json_response(session)
    if session.keys_required:
        origin = request.headers.get("origin", "")
        secure = request.scope["scheme"] == "https" or origin.startswith("https:")
        response.set_cookie(
            request.app.state.cookie_name,
            key,
            COOKIE_SECONDS,
            httponly=True,
            samesite="strict",
            secure=secure,
        )
    return response


@router.delete("/session", **operation("Sign out", Session, common=("rate_limited",)))
def sign_out(request: Request, stack: TheStack) -> Response:
    response = json_response(_session(request, stack, None))
    response.delete_cookie(request.app.state.cookie_name, httponly=True, samesite="strict")
    return response


@router.get("/summary", **operation("Get counts, durations and bytes saved", Summary))
def get_summary(stack: TheStack, project: Project) -> Response:
    with stack.database.read() as session:
        return json_response(jobs.summarise(session, project))


@router.get("/limits", **operation("Get this service's limits", ServiceLimits))
async def get_limits(stack: TheStack, _: Project) -> Response:
    return json_response(
        ServiceLimits(
            max_upload_bytes=int(stack.settings.max_upload_bytes),
            max_recipe_bytes=MAX_RECIPE_BYTES,
            max_queued_jobs=stack.settings.max_queued_jobs,
            rate_limit=stack.settings.rate_limit,
            retention_days=stack.settings.retention_days,
        )
    )


@router.get("/webhook-secret", **operation("Get the secret that signs webhooks", WebhookSecret))
def get_webhook_secret(stack: TheStack, project: Project) -> Response:
    with stack.database.read() as session:
        return json_response(WebhookSecret(session.get_one(ProjectRow, project).webhook_secret))
