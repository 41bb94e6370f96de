"""`strata guard`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Context, Exit, Option

from strata_fleet import _limits
from strata_fleet_cli import gating, options
from strata_fleet_cli.where import Where

if TYPE_CHECKING:
    from strata_fleet._connection import Connection

# Ending one of these does not end the job that it started.
_HAND_OFFS = {"ssh", "sbatch", "qsub", "bsub", "kubectl", "docker", "podman", "systemd-run"}


def guard(
    context: Context,
    job: gating.Job,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="What launches the job.")],
    stop: Annotated[
        str | None, Option("--stop", metavar="'COMMAND'", help="Stops the job on all its hosts.")
    ] = None,
    done: Annotated[
        str | None,
        Option(
            "--done", metavar="'COMMAND'", help="Exits 0 if finished, 1 if work remains, 20 if cancelled."
        ),
    ] = None,
    alive: gating.Alive = None,
    fence: gating.Fence = None,
    fence_after: gating.FenceAfter = gating.FENCE_AFTER_SECONDS,
    first: gating.First = False,
    hosts: gating.Hosts = None,
    foreground: gating.Foreground = False,
    retries: Annotated[int, Option("--retries", min=0, max=10**6, help="The most relaunches.")] = 10,
    backoff: Annotated[
        float, options.duration("--backoff", "The wait before a relaunch; it doubles, up to 10 minutes.")
    ] = 5,
    grace: Annotated[float, options.duration("--grace", "Time from SIGTERM to SIGKILL.")] = 30,
    stop_timeout: Annotated[
        float, options.duration("--stop-timeout", "Time for a stop to clear the hosts.")
    ] = 300,
    on_quiet: Annotated[
        bool, Option("--on-quiet", help="Also act when no rank has worked for many times the job's cadence.")
    ] = False,
    ignore_brake: Annotated[
        bool, Option("--ignore-brake", help="Stop it even though many jobs stalled together.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would have done.")] = False,
    aggregator: options.Aggregator = None,
    local: options.Local = False,
    config: options.Config = None,
    tls_ca: options.TlsCa = None,
    insecure: options.Insecure = False,
) -> None:
    """Keep JOB running: launch or adopt it, and stop and relaunch it when it stalls.

    Without --stop, COMMAND must be the job itself, and the guard ends its processes. Ctrl-C ends the
    guard and leaves the job running.

    \b
    Exit status:
       0  the job finished
      20  it was cancelled or ended short, and was left so
      21  the guard gave up

    \b
      strata guard denoise -- torchrun --nproc-per-node 8 train.py
      strata guard denoise --stop 'docker rm -f denoise' --done 'test -f final.pt' \\
          -- docker run -d --rm --name denoise trainer
    """
    if not _limits.is_explicit_name(job):
        raise BadParameter(f"a guarded job's name is {_limits.JOB_NAME_RULE}.", param_hint="JOB")
    gating.refuse_empty("--stop", stop)
    gating.refuse_empty("--done", done)
    if stop is None and (alive or os.path.basename(command[0]) in _HAND_OFFS):
        raise BadParameter(
            f"ending {command[0]} would not end the job, so say what does.", param_hint="--stop"
        )
    request = gating.request(
        job, command, context.obj, first, hosts, alive, foreground or stop is None, fence, fence_after
    )

    from strata_fleet_cli.guard.loop import Guard
    from strata_fleet_cli.guard.plan import Plan
    from strata_fleet_cli.guard.processes import hide_arguments
    from strata_fleet_cli.guard.rehearsal import rehearse
    from strata_fleet_cli.passing import with_aggregator

    hide_arguments(after="guard")
    plan = Plan(request, command, stop, done, retries, backoff, grace, stop_timeout, on_quiet, ignore_brake)

    def work(connection: "Connection") -> int:
        return rehearse(connection, plan) if dry_run else Guard(connection, plan).run()

    raise Exit(with_aggregator(Where(aggregator, tls_ca, insecure, local, config), work))
