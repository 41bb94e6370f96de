"""Starts the `strata` command, and has the last word on errors."""

import io
import os
import sys

from strata_fleet._errors import UserError
from strata_fleet_cli.console import say


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # gRPC's C core reads these once, on import. A gated command gets the environment without them.
    environment = dict(os.environ)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        words = sys.argv[1:]
        if words[:1] == ["gate"] and words[1:] and words[1][:1] != "-" and words[2:3] in ([], ["--"]):
            from strata_fleet_cli.passing import without_options

            if (status := without_options(words[1], words[3:], environment)) is not None:
                sys.exit(status)
        from strata_fleet_cli.commands.table import COMMANDS, build

        build([name for name in words[:1] if name in COMMANDS] or COMMANDS)(obj=environment)
    except UserError as error:
        say(f"strata: {error}")
        sys.exit(1)
