from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.output.stops import StopStrings

ALPHABET = "ab]^-\\"


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if completed := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(completed, key=len)
            return text[: end - len(stop)], stop
    return text, None


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.text(ALPHABET, max_size=4)), st.lists(st.text(ALPHABET, min_size=1, max_size=4), min_size=1))
def test_the_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    finder, shown = StopStrings(stops), ""
    for piece in pieces:
        shown += finder.add(piece)
        if finder.found:
            break
    assert (shown + finder.end(), finder.found) == first_stop("".join(pieces), stops)


def test_only_what_may_become_a_stop_string_is_held_back():
    finder = StopStrings(["END"])
    assert [finder.add(piece) for piece in ("An E", "N", "V and E", "x")] == ["An ", "", "ENV and ", "Ex"]
