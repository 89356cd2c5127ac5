"""What users declare, as the Demand message."""

from leased.client.connection import Message
from leased.errors import BadInput
from leased.terms import MAX_CARDS
from leased.units import parse_size


def demand_of(memory: object = None, count: object = None, exclusive: object = None) -> Message:
    demand: Message = {}
    if memory is not None:
        size = parse_size(memory)
        demand.update(
            {"memory_fraction": size.fraction} if size.fraction else {"memory_bytes": size.bytes}
        )
    if count is not None:
        if not str(count).strip().isdecimal() or len(str(count)) > 9 or int(str(count)) > MAX_CARDS:
            raise BadInput(
                f"count={count!r} is not a number of cards: write 1, 2 and so on up to {MAX_CARDS}"
            )
        demand["count"] = int(str(count))
    if exclusive is not None:
        if exclusive not in (True, False):
            raise BadInput(f"exclusive={exclusive!r} is not True or False")
        demand["exclusive"] = bool(exclusive)
    return demand


def has_size(demand: Message) -> bool:
    return "memory_bytes" in demand or "memory_fraction" in demand or bool(demand.get("exclusive"))
