"""`fewbits jobs list|show|cancel|download`."""

from __future__ import annotations

import argparse
import itertools
from typing import TYPE_CHECKING

from fewbits import exports
from fewbits.summaries import print_json, size_text, summary
from fewbits.terminal import columns, progress_bar, say

if TYPE_CHECKING:
    from fewbits.client import Client
    from service.schemas import Job

HEADINGS = ("ID", "NAME", "SCHEME", "STATUS", "SIZE", "WORST SQNR", "CREATED")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server_help = "default: FEWBITS_SERVER, or http://127.0.0.1:8000"
    parser.add_argument("--server", metavar="URL", help=server_help)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for action in (_list, _show, _cancel, _download):
        command = actions.add_parser(action.__name__.lstrip("_"), help=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument("--server", metavar="URL", default=argparse.SUPPRESS, help=server_help)
        if action is _list:
            command.add_argument("--status", help="queued, running, succeeded, failed, cancelled")
            command.add_argument("--verdict", help="ok, goal_missed, degraded")
            command.add_argument("--name", default="", help="part of the job's or the model's name")
            command.add_argument("--limit", type=int, default=20, metavar="N", help="default: 20")
        else:
            command.add_argument("job", metavar="ID")
        if action is _download:
            command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
            exports.add_output_arguments(command)
        else:
            command.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from fewbits.client import Client

    with Client(args.server) as client:
        status: int = args.action(client, args)
        return status


def _list(client: Client, args: argparse.Namespace) -> int:
    """the newest jobs"""
    found = client.jobs(status=args.status, verdict=args.verdict, name=args.name)
    jobs = list(itertools.islice(found, max(args.limit, 0)))
    if args.json:
        print_json(jobs)
    else:
        say(*columns([HEADINGS, *map(_row, jobs)]) if jobs else ["No jobs."])
    return 0


def _show(client: Client, args: argparse.Namespace) -> int:
    """a job, with its result or its error"""
    job = client.job(args.job)
    if args.json:
        print_json(job)
        return 0
    say(*columns([HEADINGS, _row(job)]))
    if job.error:
        say("", job.error.message)
    if job.status == "succeeded":
        say("", *summary(client.report(job)).lines())
    return 0


def _cancel(client: Client, args: argparse.Namespace) -> int:
    """stop a queued or running job"""
    job = client.cancel(args.job)
    if args.json:
        print_json(job)
    else:
        ended = "is cancelled" if job.status == "cancelled" else f"had already {job.status}"
        say(f"The job {job.id} {ended}.")
    return 0


def _download(client: Client, args: argparse.Namespace) -> int:
    """wait for a job, and write its result"""
    exports.check(args)
    with progress_bar(args.quiet) as progress:
        job = client.wait(args.job, progress=progress)
    if args.c_array:
        exports.check_c_array(job.format)
    client.download(job, args.output)
    report = client.report(job, pictures=args.pictures)
    return exports.finish(args, report, job.name or job.model_name, job)


def _row(job: Job) -> tuple[str, ...]:
    running = f"{job.progress.stage} {job.progress.fraction:.0%}"
    outcome: str = job.verdict or job.status
    if job.degraded and job.verdict == "goal_missed":
        outcome = f"degraded, {outcome}"
    return (
        job.id,
        f"{job.name} ({job.model_name})" if job.name else job.model_name,
        job.recipe.get("scheme", "auto"),
        running if job.status == "running" else outcome,
        "" if job.bytes is None else size_text(job.bytes),
        "" if job.worst_sqnr_db is None else f"{job.worst_sqnr_db:.1f} dB",
        f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
    )
