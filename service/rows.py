"""Reads that are scoped to a project, and rows as the API's documents."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from service.schemas import Page
from service.storage.tables import WorkRow

Row = TypeVar("Row", bound=WorkRow)
Document = TypeVar("Document", bound=msgspec.Struct)


def not_found(kind: str, field: str | None = None) -> FewbitsError:
    message = f"This project has no {kind} with that id. It may have been deleted."
    return FewbitsError("not_found", message, field)


def as_document(row: WorkRow, schema: type[Document], **derived: Any) -> Document:
    """The schema's fields from the row's columns of the same names, unless given."""
    fields = {name: getattr(row, name) for name in schema.__struct_fields__ if name not in derived}
    for name, value in fields.items():
        if name.endswith("_at") and value is not None:
            fields[name] = datetime.fromtimestamp(value, UTC)
    return msgspec.convert(fields | derived, schema)


def read_page(
    session: Session,
    table: type[Row],
    project: str,
    conditions: list[ColumnElement[bool]],
    cursor: str | None,
    limit: int,
    present: Callable[[Row], Document],
) -> Page[Document]:
    query = select(table).where(table.project_id == project, *conditions)
    if cursor:
        query = query.where(table.id < cursor)
    rows = session.scalars(query.order_by(table.id.desc()).limit(limit + 1)).all()
    more = rows[limit - 1].id if len(rows) > limit else None
    return Page([present(row) for row in rows[:limit]], more)
