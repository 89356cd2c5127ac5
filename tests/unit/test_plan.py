"""A job's plan changes only when a test is taken."""

import pickle

import pytest

from leased.core.needs import Need
from leased.core.needs import Test as Named
from leased.core.plan import Plan
from leased.protocol import PlanCall
from leased.units import GIB


@pytest.mark.parametrize(
    "call", [PlanCall(), PlanCall(dispatch=True), PlanCall(dispatch=True, keep_order=True)]
)
def test_reading_a_plan_leaves_it_as_it_is(call):
    candidates = [
        (
            Named(f"t{n}", fixtures=frozenset([f"f{n % 3}"]), index=n),
            Need(n % 4 * GIB, count=n % 3, seconds=n % 5 or None),
        )
        for n in range(30)
    ]
    plan = Plan(candidates, call, [24 * GIB] * 2)
    for test, _ in candidates:
        before = pickle.dumps(vars(plan))
        plan.offers(frozenset(["f1", "unknown"]), frozenset(["f2"]))
        list(plan.after(test, 0, 2))
        plan.largest_needs()
        assert pickle.dumps(vars(plan)) == before
        plan.take(test, tenant=1)
        assert test.index not in plan.left
