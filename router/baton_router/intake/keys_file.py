"""Reads the file of tenants and their keys.

Any line of two words would make its second word a key, be it a heading, a note or a placeholder. So a line counts only
if its key looks like one. No error quotes the line, because errors are logged.
"""

import re
from pathlib import Path

from baton_shared.errors import StartupError

_MIN_KEY_LENGTH = 12
_MIN_DISTINCT_CHARACTERS = 6
_MANY_DISTINCT_CHARACTERS = 16  # more than a heading has
# Random text changes often between digits and letters, or from small letters to capitals. Names and notes rarely do.
_CHANGE = re.compile(r"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])|[a-z](?=[A-Z])")
_MIN_CHANGES_IF_RANDOM = 5
# These are the characters of a Bearer token. Quotes, `<PLACEHOLDERS>`, `$VARIABLES` and `#comments` have others.
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")
_TABLE_PUNCTUATION = re.compile(r'[",;|]')


def read_keys_file(path: str, taken: dict[str, str]) -> dict[str, str]:
    """The tenant of each key, for the file's keys and for those that are already `taken`."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--api-keys-file {path} is not readable as UTF-8 text.") from error
    tenants = dict(taken)
    for number, line in enumerate(lines, 1):
        if (fields := line.split()) and not fields[0].startswith("#"):
            if mistake := _mistake_in(fields):
                raise StartupError(f"{path}, line {number}: {mistake}")
            name, key = fields
            if tenants.setdefault(key, name) != name:
                raise StartupError(f"{path}, line {number}: this key already belongs to another tenant.")
    return tenants


def _mistake_in(fields: list[str]) -> str | None:
    if len(fields) != 2 or _TABLE_PUNCTUATION.search(fields[0]):
        return "write a tenant's name, a space and a key, without quotes or commas. Begin any other line with #."
    name, key = fields
    if not name.isprintable():  # it would be another tenant than the one that it looks like
        return "the name has an invisible character. Type it again."
    if _looks_random(name) and not _looks_random(key):
        return "the name looks more like a key than the key does. Write the name first, and use a random key."
    if not _TOKEN.fullmatch(key):
        return "a key may have only ASCII letters, digits and the signs . _ ~ + / = -"
    if _is_guessable(key):
        return (
            f"this key could be guessed. Use {_MIN_KEY_LENGTH} or more varied letters and digits, as from "
            "`openssl rand -hex 16`. Begin a heading with #."
        )
    return None


def _is_guessable(key: str) -> bool:
    if len(key) < _MIN_KEY_LENGTH or len(set(key)) < _MIN_DISTINCT_CHARACTERS:
        return True
    has_letters_and_digits = any(map(str.isalpha, key)) and any(map(str.isdigit, key))
    return not (has_letters_and_digits or _looks_random(key) or len(set(key)) >= _MANY_DISTINCT_CHARACTERS)


def _looks_random(word: str) -> bool:
    return len(word) >= _MIN_KEY_LENGTH and len(_CHANGE.findall(word)) >= _MIN_CHANGES_IF_RANDOM
