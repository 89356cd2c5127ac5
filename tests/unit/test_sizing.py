"""What a test is given, where its demand and its record say different things."""

from leased.core import needs, sizing
from leased.core.records import Record
from leased.protocol import Demand
from leased.terms import NEEDS, PortTurn
from leased.units import GIB


def test_a_test_that_needs_to_be_alone_still_is_when_it_waits_for_a_port():
    record = Record((GIB,), (1,), seconds=1, needs=NEEDS.index("alone"))
    second_run = needs.Test("t", Demand(port_turn=PortTurn.AFTER_TESTS))
    asker = sizing.Asker(default=None, cards=1, is_metered=True, can_repeat=True)
    need = sizing.need(second_run, record, asker)
    assert (need.alone, need.exclusive, need.port_turn) == (True, True, PortTurn.AFTER_TESTS)
