"""What users declare, as the Demand message. Only the fields that they give are set."""

from leased.errors import BadInput
from leased.protocol import Demand, Grant
from leased.structs import changed
from leased.terms import MAX_CARDS
from leased.text import plural
from leased.units import as_text, format_size, parse_size


def demand_of(
    memory: object = None, count: object = None, exclusive: object = None, alone: object = None
) -> Demand:
    fields: dict[str, object] = {}
    if memory is not None:
        size = parse_size(memory)
        if size.fraction:
            fields["memory_fraction"] = size.fraction
        else:
            fields["memory_bytes"] = size.bytes
    if count is not None:
        text = as_text(count, "count")
        if not text.isdecimal() or int(text) > MAX_CARDS:
            raise BadInput(
                f"count={count!r} is not a number of cards: write 1, 2 and so on up to {MAX_CARDS}"
            )
        fields["count"] = int(text)
    for name, value in (("exclusive", exclusive), ("alone", alone)):
        if value not in (None, True, False):
            raise BadInput(f"{name}={as_text(value, 'truth value')} is not True or False")
        if value is not None:
            fields[name] = bool(value)
    if alone:
        fields["exclusive"] = True
    elif fields.get("exclusive") is False:  # which also outranks a farther alone=True
        fields["alone"] = False
    return changed(Demand(), **fields)


def has_size(demand: Demand) -> bool:
    return demand.memory_bytes is not None or demand.memory_fraction is not None or demand.exclusive


def says_anything(demand: Demand) -> bool:
    return bool(vars(demand))


def excess_notice(demand: Demand, enclosing: Grant, capacity_bytes: int) -> str:
    """The notice for a demand that exceeds the enclosing lease. Empty if it fits."""
    size = demand.memory_bytes or int((demand.memory_fraction or 0) * capacity_bytes)
    has_enough = enclosing.exclusive or not (demand.exclusive or size > enclosing.memory_bytes)
    if has_enough and (demand.count or 1) <= len(enclosing.cards):
        return ""
    has = f"{format_size(enclosing.memory_bytes)} on {plural(len(enclosing.cards), 'card')}"
    return f"asks for more than the lease inside which it runs, and has only that: {has}. Raise the outer one."
