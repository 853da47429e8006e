"""A tool call as an output item of a Responses reply, while its arguments arrive."""

import json
import re
import secrets
from typing import Any

from baton_router.apis.responses.tools import ToolOrigin, custom_input
from baton_router.output.calls.arguments import is_whole

_INPUT_START = '{"input": "'
_IN_STRING = re.compile(r'(?:[^"\\]+|\\["\\bfnrt]|\\u00[0-9a-f]{2})*')


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class CallItem:
    """A function's item holds its arguments. A custom tool's item holds the text of its one argument, `input`."""

    def __init__(self, origin: ToolOrigin) -> None:
        kind, prefix = ("custom_tool_call", "ctc") if origin.is_custom else ("function_call", "fc")
        self.id = new_id(prefix)
        self.field = "input" if origin.is_custom else "arguments"
        self.event_prefix = f"response.{kind}_{self.field}"
        self.is_whole = False
        self._head = {"type": kind, "id": self.id, "call_id": new_id("call"), "name": origin.name}
        if origin.namespace:
            self._head["namespace"] = origin.namespace
        self._is_custom = origin.is_custom
        self._arguments: list[str] = []
        self._sent: list[str] = []

        # For a custom tool:
        self._num_characters = 0  # of the arguments
        self._input_end: int | None = None  # how far into them the input has been read, if they begin with it

    def item(self, status: str) -> dict[str, Any]:
        return self._head | {self.field: "".join(self._sent), "status": status}

    def add(self, arguments: str) -> str:
        """Add a piece of the arguments, and return what it adds to the item."""
        self._arguments.append(arguments)
        self._sent.append(self._more_input(arguments) if self._is_custom else arguments)
        return self._sent[-1]

    def end(self) -> str:
        """Return what the end of the call adds to the item."""
        arguments = "".join(self._arguments)
        self.is_whole = is_whole(arguments)
        if not self._is_custom:
            return ""
        if self._input_end is None:
            rest = "" if _INPUT_START.startswith(arguments) else custom_input(arguments)
        else:
            # If the model went wrong inside the input, the part before that must not pass for all of it.
            rest = "" if self.is_whole else arguments[self._input_end :].removesuffix('"')
        self._sent.append(rest)
        return rest

    def _more_input(self, piece: str) -> str:
        start, self._num_characters = self._num_characters, self._num_characters + len(piece)
        if start == 0 and piece.startswith(_INPUT_START):  # a call's first piece reaches into its first value
            piece = piece.removeprefix(_INPUT_START)
            start = self._input_end = len(_INPUT_START)
        if start != self._input_end:
            return ""
        escaped = _IN_STRING.match(piece)
        assert escaped is not None
        self._input_end = start + escaped.end()
        return str(json.loads(f'"{escaped[0]}"', strict=False))
