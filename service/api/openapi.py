"""The OpenAPI document. FastAPI describes paths and parameters, and msgspec the bodies."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Response

from quant.api.recipe import Recipe
from service.api.examples import EXAMPLES
from service.problems import PROBLEMS
from service.schemas import Problem

REFERENCE = "#/components/schemas/{name}"
ANY_REQUEST = ("bad_host", "bad_origin", "internal_error", "database_unavailable", "busy")
ANY_API_CALL = ("bad_key", "wrong_project", "rate_limited", "invalid_request")
ANY_BODY = ("request_timeout",)

UPLOAD_BODY = {
    "multipart/form-data": {
        "schema": {
            "type": "object",
            "properties": {"file": {"type": "string", "format": "binary"}},
            "required": ["file"],
        }
    }
}

_schemas: list[Any] = [Recipe]


def _schema(document: Any) -> dict[str, Any]:
    _schemas.append(document)
    return msgspec.json.schema_components([document], ref_template=REFERENCE)[0][0]


def _content(document: Any) -> dict[str, Any]:
    if isinstance(document, dict):
        return document
    if isinstance(document, str):
        return {document: {}}
    return {"application/json": {"schema": _schema(document)}}


def operation(
    summary: str,
    answer: Any = None,
    *problems: str,
    status: int = 200,
    body: Any = None,
    common: tuple[str, ...] = ANY_API_CALL,
) -> dict[str, Any]:
    """A route's keyword arguments. `answer` is a schema or a media type; `problems` are codes."""
    responses: dict[int, Any] = {status: {"description": HTTPStatus(status).phrase}}
    if answer:
        responses[status]["content"] = _content(answer)
    schema = _schema(Problem)
    for code in (*problems, *(ANY_BODY if body else ()), *common, *ANY_REQUEST):
        refusal, meaning = PROBLEMS[code]
        blank = {"schema": schema, "examples": {}}
        entry = responses.setdefault(
            refusal, {"description": "", "content": {"application/problem+json": blank}}
        )
        entry["description"] += f"- `{code}`: {meaning}\n"
        example = Problem(
            title=HTTPStatus(refusal).phrase, status=refusal, code=code, detail=meaning
        )
        examples = entry["content"]["application/problem+json"]["examples"]
        examples[code] = {"value": msgspec.to_builtins(example)}
    return {
        "summary": summary,
        "status_code": status,
        "response_class": Response,
        "responses": dict(sorted(responses.items())),
        "openapi_extra": body and {"requestBody": {"required": True, "content": _content(body)}},
    }


def add_schemas(app: FastAPI) -> None:
    describe_paths = app.openapi

    def describe() -> dict[str, Any]:
        document = describe_paths()
        components = msgspec.json.schema_components(_schemas, ref_template=REFERENCE)[1]
        for name, example in EXAMPLES.items():
            components[name]["examples"] = [example]
        document["components"]["schemas"] = components
        return document

    app.openapi = describe  # type: ignore[method-assign]
