"""The `baton` command: reads the command line, the environment and the settings file, and runs one command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from baton_deploy import ERROR_PREFIX
from baton_deploy.cli.commands import COMMANDS, FILE_FLAGS, Command
from baton_deploy.cli.flags import add_flags, read_flags
from baton_deploy.cli.mistakes import explain_command, explain_flags
from baton_deploy.cli.settings_file import read_settings_file
from baton_shared.errors import StartupError
from baton_shared.logs.privacy import OWN_PACKAGES, censor_log_records
from baton_shared.logs.request_log import TIME_FORMAT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


class _PrintVersion(argparse.Action):
    """Unlike argparse's own action, this looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"baton {version('baton-serve')}")
        parser.exit()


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
    """The command that `words` name, and the values of the settings that were given for it."""
    if not words or words[0] not in (*COMMANDS, "-h", "--help", "--version"):
        raise StartupError(explain_command(words))
    arguments, unknown = _parser().parse_known_args(words)
    if mistake := explain_flags(arguments.command, words[1:], unknown):
        raise StartupError(f"{mistake} See `baton {arguments.command} --help`.")
    command = COMMANDS[arguments.command]
    path = read_flags(FILE_FLAGS, arguments, environment, {}).get("config")
    # One file can serve a whole fleet, so it may hold the settings of other commands too.
    fields = {flag.field for each in COMMANDS.values() for flag in each.flags}
    return command, read_flags(command.flags, arguments, environment, read_settings_file(path, fields) if path else {})


def _parser() -> _Parser:
    parser = _Parser(
        prog="baton",
        description="Serve a language model, with prefill and decode on separate workers.",
        epilog=f"Example:\n  {COMMANDS['up'].example}\n\n`baton COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show Baton's version and exit")
    subparsers = parser.add_subparsers(title="Commands", dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.run.__doc__,
            description=f"{command.run.__doc__}\n\nExample:\n  {command.example}",
            usage=" ".join(["%(prog)s", *command.operands, "[flags]"]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        add_flags(subparser, [*command.flags, *FILE_FLAGS])
    return parser


def _start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt=TIME_FORMAT)
    censor_log_records()
    for package in OWN_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    # Otherwise transformers warns that torch is missing, although a router does not need it.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
