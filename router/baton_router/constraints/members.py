"""The order of an object's members: that of its schema, or any."""

from typing import NamedTuple

from baton_router.constraints.lark import NOTHING, Lark

_NUM_BITS = 64  # of a rule's parameter in llguidance


class Member(NamedTuple):
    pair: str  # the rule for its key and value
    is_required: bool


def in_order(lark: Lark, members: list[Member], others: list[str], separator: str) -> str:
    """The rule for `members`, followed by any number of the pairs in `others`."""
    # The rules are built from the last pair backwards. `first` matches the remaining pairs when none has been
    # written yet. `rest` matches them when one has, so it puts a separator before each.
    first = rest = NOTHING
    if others:
        other = lark.rule(" | ".join(others))
        rest = lark.rule(f"({separator} {other})*")
        first = lark.rule(f"({other} {rest})?")
    for pair, is_required in reversed(members):
        first = lark.rule(f"{pair} {rest}" if is_required else f"{pair} {rest} | {first}")
        rest = lark.rule(f"{separator} {pair} {rest}" if is_required else f"({separator} {pair})? {rest}")
    return first


def in_any_order(lark: Lark, members: list[Member], others: list[str], separator: str) -> str:
    """Like `in_order`, but a model that skips a member can still write it later.

    The rules have a parameter with one bit for each member that has been written, the required ones first. So their
    size grows with the number of members, and not with the number of their orders.
    """
    required = [member.pair for member in members if member.is_required]
    pairs = required + [member.pair for member in members if not member.is_required]
    if len(required) > _NUM_BITS or len(pairs) + len(others) < 2 or not pairs:
        return in_order(lark, members, others, separator)
    unwritten, rest = lark.reserve(), lark.reserve()
    choices = [f"{pair} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, pair in enumerate(pairs[:_NUM_BITS])]
    # An optional member that gets no bit may be written twice. Its last value counts.
    choices += [f"{pair} {rest}::_" for pair in pairs[_NUM_BITS:]]
    lark.define(f"{unwritten}::_", "\n | ".join(choices))

    # Other pairs have to wait for the required members, or a model that misnames one could go on for ever.
    is_complete = f"is_ones([0:{len(required)}])" if required else "true"
    has_unwritten = f"not(is_ones([0:{len(pairs)}]))" if len(pairs) <= _NUM_BITS else "true"
    starts = [f"{unwritten}::0x0"] + ([] if required else [NOTHING])
    endings = [f"{NOTHING} %if {is_complete}", f"{separator} {unwritten}::_ %if {has_unwritten}"]
    if others:
        other = lark.rule(" | ".join(others))
        run = lark.rule(f"({separator} {other})+")
        starts += [] if required else [f"{other} {rest}::0x0"]
        endings.append(f"{run} %if {is_complete}")
        endings.append(f"{run} {separator} {unwritten}::_ %if and({is_complete}, {has_unwritten})")
    lark.define(f"{rest}::_", "\n | ".join(endings))
    return lark.rule(" | ".join(starts))
