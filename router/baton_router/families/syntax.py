"""The types that describe how a family of models writes reasoning and tool calls."""

from msgspec import Struct


class ReasoningSyntax(Struct, kw_only=True, frozen=True):
    sign: str  # a template has this syntax if its source contains this text
    open: str
    close: str
    answer: str = ""  # what has to come before the answer's text
    wrappers: tuple[str, ...] = ()  # tags that may enclose the answer after reasoning


class PairSyntax(Struct, kw_only=True, frozen=True):
    """Arguments that are written one at a time, not as a JSON object. KEY and VALUE are placeholders."""

    key: str
    key_pattern: str  # the keys that can be read back
    value: str = "VALUE"  # written in JSON
    string: str | None = None  # written as it is, with no escapes; None if strings are JSON too
    separator: str = ""
    nested: bool = False  # objects and arrays at any depth use this syntax, with sorted keys
    verbatim: tuple[str, str] | None = None  # what may enclose a string inside its tag, as XML's CDATA does

    @property
    def untyped(self) -> bool:
        """Whether only the tool's schema can tell the string "1" from the number."""
        return self.string == self.value

    @property
    def in_tags(self) -> bool:
        return self.string is not None and not self.nested


class CallSyntax(Struct, kw_only=True, frozen=True):
    """How a family writes tool calls. The parser uses the fields for reading, and the grammar those for writing."""

    name: str
    signs: tuple[str, ...]  # a template has this syntax if its source contains all of these

    # Reading. A call is a head, its arguments, and tails. Whitespace in a head stands for any whitespace, or for none.
    opens: tuple[str, ...]  # the markers with which a head can begin
    close: str | None  # the marker that ends a call or a list of calls
    wrappers: tuple[str, ...] = ()  # markers that enclose a series of calls
    heads: tuple[str, ...]  # a head without NAME is followed by a JSON object that holds the name and the arguments
    slips: tuple[str, ...] = ()  # heads that models write by mistake; they count only for a tool that was offered
    next_heads: tuple[str, ...] = ()  # the heads of the later calls in a list, which follow the arguments before them
    closers: tuple[str, ...] = ()  # what may come between the arguments and `close`
    bare: str | None = None  # if a call may be just a JSON object with no marker, the key of its arguments

    # Writing: `begin`, then calls joined by `between`, then `end`. NAME and ARGUMENTS are placeholders, and so are
    # ANY_ID and ANY_INDEX, which the model chooses.
    begin: str = ""  # if empty, no text can come before a call
    forms: tuple[str, ...]  # the ways to write one call
    between: str | None = None  # None: the template can hold only one call in a turn
    end: str = ""
    pairs: PairSyntax | None = None  # None: the arguments are a JSON object

    @property
    def tails(self) -> tuple[str, ...]:
        """What follows a call's arguments. A model may leave out any of it."""
        return (*self.closers, self.close) if self.close else self.closers

    @property
    def ends(self) -> tuple[str, ...]:
        """The markers that show that a call is over, however it was written."""
        return (*self.opens, *self.wrappers, *filter(None, [self.close]))


class Family(Struct, frozen=True):
    reasoning: ReasoningSyntax | None
    calls: CallSyntax

    @property
    def markers(self) -> list[str]:
        """The texts at which a reply can turn from one part to another."""
        markers = [*self.calls.opens, self.calls.close, *self.calls.wrappers]
        if self.reasoning:
            markers += [self.reasoning.open, self.reasoning.close, *self.reasoning.wrappers]
        return [marker for marker in markers if marker]

    @property
    def spelling(self) -> str:
        """All the text that the syntax is made of. It is searched for the special tokens that the family uses."""
        calls, pairs = self.calls, self.calls.pairs
        texts = [*self.markers, calls.begin, *calls.forms, calls.between or "", calls.end, *calls.heads]
        if pairs:
            texts += [pairs.key, pairs.value, pairs.string or ""]
        return "\0".join(texts)
