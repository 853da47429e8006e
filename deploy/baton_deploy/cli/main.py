"""The `baton` command: reads the command line, the environment and the settings file, and runs one command."""

import argparse
import difflib
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from baton_deploy import ERROR_PREFIX
from baton_deploy.cli.commands import COMMANDS, Command
from baton_deploy.cli.flags import add_flag, flags_of, read_flags
from baton_deploy.cli.settings_file import read_settings_file
from baton_deploy.settings import FileSettings
from baton_shared.errors import StartupError
from baton_shared.request_log import TIME_FORMAT

_PACKAGES = ("baton_shared", "baton_router", "baton_worker", "baton_deploy")
_FILE_FLAGS = flags_of(FileSettings)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def main() -> None:
    try:
        command, values = parse(sys.argv[1:] or ["--help"], os.environ)
        _start_logging()
        command.run(values)
    except StartupError as error:
        sys.exit(ERROR_PREFIX + " ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as in `baton status --watch | head`
        os._exit(128 + signal.SIGPIPE)  # an ordinary exit would try to flush the output again


def parse(words: Sequence[str], environment: Mapping[str, str]) -> tuple[Command, dict[str, Any]]:
    parser = _Parser(prog="baton", description="Serve a language model from a fleet.", allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary = command.run.__doc__
        usage = " ".join(["%(prog)s", *command.operands, "[flags]"])
        subparser = subparsers.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        for flag in (*command.flags, *_FILE_FLAGS):
            add_flag(subparser, flag)
    arguments, unknown = parser.parse_known_args(words)
    command = COMMANDS[arguments.command]
    if unknown:
        subparsers.choices[arguments.command].error(_explain(unknown, command))
    path = read_flags(_FILE_FLAGS, arguments, environment, {}).get("config")
    # One file can serve a whole fleet, so it may hold the settings of other commands too.
    fields = {flag.field for each in COMMANDS.values() for flag in each.flags}
    return command, read_flags(command.flags, arguments, environment, read_settings_file(path, fields) if path else {})


def _explain(unknown: list[str], command: Command) -> str:
    """Names a flag but no value, which may be a key."""
    names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    if not names:
        return "give " + "".join(f"one {name}, and " for name in command.operands) + "one value after each flag"
    close = difflib.get_close_matches(names[0], [flag.name for flag in (*command.flags, *_FILE_FLAGS)], n=1, cutoff=0.7)
    return f"there is no flag {names[0]}" + (f"; the nearest is {close[0]}" if close else "")


def _start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt=TIME_FORMAT)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    # Otherwise transformers tells a router, which needs none, that torch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
