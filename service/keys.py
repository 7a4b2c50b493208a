"""Projects and their API keys."""

from __future__ import annotations

import base64
import hashlib
import re
import secrets
from collections.abc import Sequence

from sqlalchemy import select, text
from sqlalchemy.orm import Session

from quant.api.errors import InputError
from service.storage.tables import KeyRow, Now, ProjectRow, new_id

# A service with no keys works in this project, so a first key for it sees the earlier work.
DEFAULT_PROJECT = "default"


def ensure_project(session: Session, name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
        rule = "use up to 63 lower-case letters, digits, dots, dashes and underscores"
        raise InputError("bad_project", f"{name!r} cannot be a project's name: {rule}.")
    secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
    insert = "INSERT INTO projects (id, webhook_secret) VALUES (:id, :secret)"
    session.execute(text(f"{insert} ON CONFLICT DO NOTHING"), {"id": name, "secret": secret})


def lock_project(session: Session, project: str) -> None:
    """Make the project's submissions, uploads and deletions take turns."""
    row = select(ProjectRow.id).where(ProjectRow.id == project)
    session.execute(row.with_for_update(key_share=True))


def _digest(key: str) -> str:
    # A key is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()


def create_key(session: Session, project: str, name: str) -> tuple[str, str]:
    """The new key's id, and the key itself, which is not stored."""
    ensure_project(session, project)
    key_id, key = new_id("key"), f"fb_{secrets.token_hex(32)}"
    session.add(KeyRow(id=key_id, project_id=project, name=name, sha256=_digest(key)))
    return key_id, key


def find_key(session: Session, key: str) -> KeyRow | None:
    valid = select(KeyRow).where(KeyRow.sha256 == _digest(key), KeyRow.revoked_at.is_(None))
    return session.scalar(valid)


def list_keys(session: Session) -> Sequence[KeyRow]:
    return session.scalars(select(KeyRow).order_by(KeyRow.id)).all()


def revoke_key(session: Session, key_id: str) -> None:
    if (row := session.get(KeyRow, key_id)) is None:
        raise InputError("not_found", "There is no key with that id. See `fewbits keys list`.")
    row.revoked_at = row.revoked_at or Now()


def keys_required(session: Session) -> bool:
    """Revoked keys count: revoking the last one must not open the service."""
    return session.scalar(select(KeyRow.id).limit(1)) is not None


def still_valid(session: Session, key_ids: set[str | None]) -> set[str | None]:
    """Those that would be let in now. None stands for a caller with no key."""
    valid = select(KeyRow.id).where(KeyRow.id.in_(key_ids - {None}), KeyRow.revoked_at.is_(None))
    found: set[str | None] = set(session.scalars(valid))
    return found | {None} if None in key_ids and not keys_required(session) else found


def service_id(session: Session) -> str:
    """The same in all processes of one service, and in no other."""
    return _digest(session.get_one(ProjectRow, DEFAULT_PROJECT).webhook_secret)[:12]
