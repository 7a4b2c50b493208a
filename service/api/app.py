"""Puts the API together."""

from __future__ import annotations

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from quant import __version__
from quant.api.errors import FewbitsError
from service import dashboard
from service.api import jobs, operations, project, results, uploads
from service.api.callers import PROJECT_HEADER, RateLimit
from service.api.guard import Guard, problem_response
from service.api.openapi import add_schemas
from service.api.waiting import WaitingRoom
from service.keys import service_id
from service.stack import Stack

DESCRIPTION = """
Upload a model and calibration data, submit a job, wait for it, and download a checked integer
`.tflite` file with a report of how close it is to its source.

Errors are RFC 9457 problem documents with a stable `code`. Once the service has a key, every
call needs one, and sees only the models, datasets and jobs of that key's project.
"""


def create_app(stack: Stack, connections: int = 1000) -> FastAPI:
    app = FastAPIOffline(
        title="fewbits",
        version=__version__,
        description=DESCRIPTION,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # its default is a site on the internet
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        exception_handlers={RequestValidationError: _bad_parameter, HTTPException: _no_route},
    )
    app.state.stack = stack
    app.state.rate_limit = RateLimit(stack.settings.rate_limit)
    # A quarter of the connections is kept for calls that answer at once, such as deletions.
    app.state.waiting_room = WaitingRoom(stack, connections * 3 // 4)
    with stack.database.read() as session:
        # Browsers keep cookies by host alone, so services on two ports need two names.
        app.state.cookie_name = f"fewbits_key_{service_id(session)}"
    routers = (jobs.router, results.router, project.router, operations.router, dashboard.router)
    for router in (uploads.models, uploads.datasets, *routers):
        app.include_router(router)
    add_schemas(app)
    app.add_middleware(Guard, stack=stack)
    if origins := stack.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "PATCH", "DELETE"],
            allow_headers=["Authorization", "Idempotency-Key", PROJECT_HEADER],
            expose_headers=["Content-Disposition", "ETag", "Location", "Retry-After"],
        )
    return app


async def _bad_parameter(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    name = first["loc"][-1]
    return problem_response(FewbitsError("invalid_request", f"{name}: {first['msg']}.", name))


async def _no_route(_: Request, error: HTTPException) -> Response:
    is_method = error.status_code == HTTPStatus.METHOD_NOT_ALLOWED
    code = "method_not_allowed" if is_method else "not_found"
    response = problem_response(FewbitsError(code, f"{error.detail}. /docs lists the requests."))
    response.headers.update(error.headers or {})
    return response
