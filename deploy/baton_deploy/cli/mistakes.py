"""Explains what is wrong with a command line. An explanation names flags but never a value, which may be a key."""

import difflib
from collections.abc import Sequence
from itertools import takewhile

from baton_deploy.cli.commands import COMMANDS, FILE_FLAGS
from baton_deploy.cli.vllm_flags import COMMAND_ADVICE, find_vllm_flag


def explain_command(words: Sequence[str]) -> str:
    """What to say when the first word is not a command."""
    if words and words[0] in COMMAND_ADVICE:
        return f"`{words[0]}` is a vLLM command. {COMMAND_ADVICE[words[0]]}"
    return f"Start with a command, as in `baton up MODEL`. The commands are {', '.join(COMMANDS)}. See `baton --help`."


def explain_flags(command: str, words: Sequence[str], unknown: Sequence[str]) -> str | None:
    """What is wrong with a command's `words`, of which argparse did not recognise those in `unknown`."""
    own = _flag_names(command)
    # All the words are searched, because argparse takes an unknown `--flag=a b` for MODEL.
    names = dict.fromkeys(word.partition("=")[0] for word in takewhile(lambda word: word != "--", words))
    if advice := [text for name in names if name not in own and (text := _advise(command, name))]:
        return " ".join(advice)
    if not unknown:
        return None
    if name := next((word.partition("=")[0] for word in unknown if word.startswith("--")), None):
        close = difflib.get_close_matches(name, own, n=1, cutoff=0.7)
        return f"There is no flag {name}" + (f"; the nearest is {close[0]}." if close else ".")
    operands = "".join(f"one {operand}, and " for operand in COMMANDS[command].operands)
    return f"Give {operands}one value after each flag. To give a flag several values, repeat the flag."


def _advise(command: str, name: str) -> str | None:
    """Advice for a flag that is vLLM's, belongs to another command, or is written with underscores."""
    own, dashed = _flag_names(command), name.replace("_", "-")
    if dashed in own:
        return f"Write {name} as {dashed}."
    if commands := _commands_with(dashed):
        return f"{dashed} is a flag of {commands}."
    if flag := find_vllm_flag(name):
        advice = f"{name.partition('.')[0]} is a vLLM flag. {flag.advice}"
        if flag.equivalent and flag.equivalent not in own:
            advice += f" {flag.equivalent} is a flag of {_commands_with(flag.equivalent)}."
        return advice
    return None


def _flag_names(command: str) -> list[str]:
    return [flag.name for flag in (*COMMANDS[command].flags, *FILE_FLAGS) if not flag.required]


def _commands_with(name: str) -> str:
    return " and ".join(f"`baton {command}`" for command in COMMANDS if name in _flag_names(command))
