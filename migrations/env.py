"""Alembic's entry point. The service passes its connection; the `alembic` command does not."""

from alembic import context
from sqlalchemy import Connection

from service.settings import load_settings
from service.stack import connect
from service.storage.tables import Base


def run(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=Base.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if connection := context.config.attributes.get("connection"):
    run(connection)
else:
    with connect(load_settings()).write() as session:
        run(session.connection())
