"""Makes use of a call's arguments that may not be whole, because the call was cut off or went wrong."""

import json

import msgspec

_decode = json.JSONDecoder().raw_decode


def is_whole(arguments: str) -> bool:
    try:
        msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def whole_members(arguments: str) -> str:
    """A JSON object with those arguments of a cut call that were written to their end."""
    position = end = len("{")
    try:
        while True:
            _, position = _decode(arguments, position)
            _, position = _decode(arguments, position + len(": "))
            end, position = position, position + len(", ")
    except (ValueError, RecursionError):
        members = arguments[:end] + "}"
    return members if is_whole(members) else "{}"
