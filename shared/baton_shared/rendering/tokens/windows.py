"""Tokenizes a long text one window at a time, so that memory stays small and the work can stop between windows.

Cutting a text at an arbitrary place would change its ids. So a cut is made only where it is seen to change nothing: the
end of a window is tokenized again by itself, and must give the ids that it had within the window. The next window
starts at that cut. Where no cut is found, the window doubles.
"""

from collections.abc import Callable

from baton_shared.rendering.budget import Budget

ID_BYTES = 4
WINDOW_CHARS = 2**17
_OVERLAP_CHARS = 1024
_MAX_CUTS_TRIED = 256  # one of this many neighbouring places is the start of a token

# Takes a text and whether it is the start of the whole text. Returns packed ids.
Encode = Callable[[str, bool], bytes]


def encode_in_windows(encode: Encode, text: str, budget: Budget, num_earlier_tokens: int = 0) -> bytes:
    """Return the ids of `encode(text, True)`. `num_earlier_tokens` of the budget are already used."""
    if len(text) <= WINDOW_CHARS:
        return encode(text, True)
    settled = bytearray()  # the ids of text[:start]
    start, size, first_id = 0, WINDOW_CHARS, b""
    while True:
        window = text[start : start + size]
        ids = encode(window, start == 0)
        if not ids.startswith(first_id):
            # Text beyond the overlap has changed the token at the last cut, so that cut was not safe after all.
            settled.clear()
            start, size, first_id = 0, 2 * size, b""
            continue
        if start + size >= len(text):
            return b"".join((settled, ids))
        if cut := _find_cut(encode, window, ids):
            num_chars, num_bytes = cut
            settled += ids[:num_bytes]
            start, first_id = start + num_chars, ids[num_bytes : num_bytes + ID_BYTES]
            budget.check(num_earlier_tokens + len(settled) // ID_BYTES)
        else:
            size *= 2
            # The text that follows can merge some of this window's tokens, so only half of them are counted.
            budget.check(num_earlier_tokens + (len(settled) + len(ids) // 2) // ID_BYTES)


def _find_cut(encode: Encode, window: str, ids: bytes) -> tuple[int, int] | None:
    """Find a safe cut near the window's end. Return its offset in `window` and its offset in `ids`."""
    if window[-_OVERLAP_CHARS:].isspace():
        return None  # how a run of whitespace is split into words depends on its far end
    for overlap in range(_OVERLAP_CHARS, _OVERLAP_CHARS + _MAX_CUTS_TRIED):
        tail = encode(window[-overlap:], False)
        if tail and ids.endswith(tail):
            return len(window) - overlap, len(ids) - len(tail)
    return None
