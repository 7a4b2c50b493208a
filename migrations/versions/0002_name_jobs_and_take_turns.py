"""Name jobs, keep more of each report in its job's row, and let projects take turns.

Columns are only added: on SQLite, rebuilding `jobs` would delete the results that hang on it.
"""

import json

import sqlalchemy as sa
from alembic import op

from service.names import fold

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for column in (
        sa.Column("name", sa.Text()),
        sa.Column("rerun_of", sa.Text()),
        sa.Column("model_sha256", sa.Text()),
        sa.Column("search_text", sa.Text(), nullable=False, server_default=""),
        sa.Column("degraded", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("format", sa.Text()),
        sa.Column("loss", sa.Double()),
        sa.Column("worst_sqnr_db", sa.Double()),
        sa.Column("checked_on", sa.JSON()),
    ):
        op.add_column("jobs", column)
    op.add_column("uploads", sa.Column("search_text", sa.Text(), nullable=False, server_default=""))
    op.add_column("uploads", sa.Column("used_at", sa.Double(), nullable=False, server_default="0"))
    op.create_index("ix_jobs_finished_at", "jobs", ["finished_at"])
    op.create_index("ix_uploads_used_at", "uploads", ["used_at"])
    op.create_index("ix_uploads_project_id_status_id", "uploads", ["project_id", "status", "id"])
    op.create_table(
        "turns",
        sa.Column("project_id", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("taken_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("project_id", "queue", name="pk_turns"),
    )
    connection = op.get_bind()
    tables = sa.MetaData()
    tables.reflect(connection, only=("jobs", "uploads", "chunks"))
    _fill_uploads(connection, *(tables.tables[name] for name in ("uploads", "jobs")))
    _fill_jobs(connection, *(tables.tables[name] for name in ("jobs", "uploads", "chunks")))


def _fill_uploads(connection: sa.Connection, uploads: sa.Table, jobs: sa.Table) -> None:
    last_used: dict[str, float] = {}
    for use in (jobs.c.model_id, jobs.c.dataset_id, jobs.c.eval_dataset_id):
        latest = sa.select(use, sa.func.max(jobs.c.created_at)).group_by(use)
        for upload_id, time in connection.execute(latest):
            last_used[upload_id] = max(time, last_used.get(upload_id, 0))
    rows = connection.execute(sa.select(uploads.c.id, uploads.c.name, uploads.c.created_at)).all()
    for upload_id, name, created_at in rows:
        values = {"search_text": fold(name), "used_at": last_used.get(upload_id, created_at)}
        connection.execute(uploads.update().filter_by(id=upload_id).values(values))


def _fill_jobs(
    connection: sa.Connection, jobs: sa.Table, uploads: sa.Table, chunks: sa.Table
) -> None:
    listing = sa.select(jobs.c.id, jobs.c.status, jobs.c.model_name, uploads.c.sha256)
    listing = listing.outerjoin(uploads, uploads.c.id == jobs.c.model_id)
    reports = sa.select(chunks.c.data).filter_by(artifact="report").order_by(chunks.c.position)
    for job_id, status, model_name, sha256 in connection.execute(listing).all():
        values = {"search_text": fold(model_name), "model_sha256": sha256}
        if status == "succeeded":
            report = json.loads(b"".join(connection.scalars(reports.filter_by(job_id=job_id))))
            values |= {
                "degraded": report["verdict"] == "degraded"
                or any(finding["code"] == "degraded" for finding in report["findings"]),
                "worst_sqnr_db": min((port["sqnr_db"] for port in report["outputs"]), default=None),
                "format": "tflite",
                "checked_on": report["checked_on"],
            }
        connection.execute(jobs.update().filter_by(id=job_id).values(values))
