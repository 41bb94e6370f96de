"""Reaches an aggregator that can vouch, and passes the gate. Each function gives an exit status."""

import shutil
from collections.abc import Callable, Mapping

from strata_fleet._connection import Connection
from strata_fleet._errors import UserError
from strata_fleet._gate import UNKNOWN, Gate, Request, exit_status, missing_listing
from strata_fleet._limits import is_gate_name
from strata_fleet._machine import state_directory
from strata_fleet._text import printable
from strata_fleet.v1 import gate_pb2
from strata_fleet_cli.connect import configured, connect
from strata_fleet_cli.console import say, until_pipe_closes
from strata_fleet_cli.launch import run_command
from strata_fleet_cli.where import Where


def without_options(job: str, command: list[str], environment: Mapping[str, str]) -> int | None:
    """`strata gate JOB [-- COMMAND...]` without Typer, which takes longer to load than all the rest.
    None leaves it to Typer, since there is an option after all, or a mistake to explain."""
    sound = not command or (shutil.which(command[0]) and not missing_listing(command, None))
    if not (sound and is_gate_name(job)) or environment.keys() & {"STRATA_TLS_CA", "STRATA_INSECURE"}:
        return None
    request = Request(job, environment)
    try:
        return with_aggregator(Where(None, None, False), lambda c: pass_gate(c, request, command, False))
    except KeyboardInterrupt:
        return 130


def with_aggregator(where: Where, work: Callable[[Connection], int]) -> int:
    if not (where.local or configured(where)):
        say(
            "unknown: no aggregator is configured, and one host cannot vouch for a fleet.",
            "Pass --aggregator or set STRATA_AGGREGATOR; or --local, if the job runs on this host alone.",
        )
        return UNKNOWN
    try:
        with connect(where, state_directory() / "local") as connection:
            return work(connection)
    except UserError as error:
        say(f"unknown: {error}")
        return UNKNOWN


def pass_gate(connection: Connection, request: Request, command: list[str] | None, wait: bool) -> int:
    job = request.job
    gate = Gate(connection, request, lambda line: say(f"{job}: {line}"))
    answer = gate.until_open(bool(command), wait, lambda answer: _tell(say, f"waiting for {job}", answer))
    if not command or exit_status(answer):
        with until_pipe_closes():
            _tell(say if command else print, job, answer)
        return exit_status(answer)
    say(f"{job}: launching attempt {answer.lease.attempt}")
    try:
        return gate.launch(answer.lease.attempt, lambda marks: run_command(command, marks))
    except OSError as error:
        say(f"strata: cannot run {command[0]}: {error.strerror}")
        return 126


def _tell(write: Callable[[str], None], subject: str, answer: gate_pb2.GateAnswer) -> None:
    for number, line in enumerate(answer.lines):
        write(printable(f"  {line}" if number else f"{subject}: {line}"))
