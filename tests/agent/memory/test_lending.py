"""The rule that divides a card among elastic containers."""

from hypothesis import given
from hypothesis import strategies as st

from aliquot.agent.memory.lending import KEPT_BYTES, LEAST_KEPT_BYTES, Tenant, divide

GIB = 1 << 30


def tenant(grant, held, *, ceiling=100, owed=0, wishes=(), booked=None, **rest):
    booked = held if booked is None else booked
    return Tenant(
        grant * GIB, ceiling * GIB, held * GIB, booked * GIB, owed * GIB, tuple(w * GIB for w in wishes), **rest
    )


def limits(division):
    return {key: terms.limit // GIB for key, terms in division.terms.items()}


def test_with_no_borrower_everyone_may_use_its_grant_even_if_the_host_holds_some():
    division = divide(10 * GIB, {"a": tenant(8, 7), "b": tenant(8, 3, owed=5)})
    assert (limits(division), division.short) == ({"a": 8, "b": 8}, 0)


def test_memory_that_is_promised_to_nobody_is_lent_before_an_unused_grant():
    assert limits(divide(16 * GIB, {"a": tenant(4, 4, wishes=[3]), "b": tenant(8, 1)})) == {"a": 7, "b": 8}
    assert limits(divide(16 * GIB, {"a": tenant(4, 4, wishes=[8]), "b": tenant(8, 1)})) == {"a": 12, "b": 3}


def test_a_wish_is_met_whole_or_not_at_all_and_a_large_one_does_not_hold_up_a_small_one():
    assert limits(divide(16 * GIB, {"a": tenant(4, 4, wishes=[13, 2]), "b": tenant(8, 0)})) == {"a": 6, "b": 8}
    assert limits(divide(16 * GIB, {"a": tenant(4, 4, ceiling=5, wishes=[2])})) == {"a": 4}


def test_the_reach_leaves_out_what_is_kept_for_a_running_owner_and_the_margin():
    division = divide(16 * GIB, {"a": tenant(4, 4), "b": tenant(8, 1), "c": tenant(2, 0)}, margin=GIB)
    assert division.terms["a"].reach == 14 * GIB - KEPT_BYTES


def test_the_borrower_that_is_furthest_over_is_the_victim_and_no_more_are_than_needed():
    tenants = {"near": tenant(7, 8), "far": tenant(1, 4), "owner": tenant(8, 4, owed=3)}
    division = divide(16 * GIB, tenants)
    assert (division.victims, division.short) == (("far",), 3 * GIB + LEAST_KEPT_BYTES)
    assert limits(division) == {"near": 8, "far": 1, "owner": 4}


def test_nobody_is_stopped_for_memory_that_is_on_its_way_back():
    tenants = {"near": tenant(7, 8), "far": tenant(1, 4, is_leaving=True), "owner": tenant(8, 4, owed=3)}
    assert divide(16 * GIB, tenants).victims == ()
    del tenants["far"]
    division = divide(12 * GIB, tenants, returning=4 * GIB)
    assert (division.victims, limits(division)["owner"]) == ((), 4)


def test_nobody_is_stopped_for_a_wish():
    division = divide(16 * GIB, {"a": tenant(4, 14), "b": tenant(8, 1, wishes=[8])})
    assert (division.short, division.terms["b"].reach) == (0, 8 * GIB)


def test_one_that_took_memory_without_a_loan_pays_for_that_itself():
    division = divide(16 * GIB, {"lent": tenant(2, 11), "taker": tenant(4, 6, booked=4)})
    assert (division.victims, division.terms["taker"].booked) == (("taker",), 4 * GIB)


SIZES = st.integers(0, 400).map(lambda steps: steps * (16 << 20))


@st.composite
def cards(draw):
    tenants = {}
    for key in range(draw(st.integers(1, 5))):
        grant, held, wishes = draw(SIZES), draw(SIZES), tuple(draw(st.lists(SIZES, max_size=2)))
        tenants[key] = Tenant(grant, grant + draw(SIZES), held, held, draw(SIZES), wishes)
    return sum(each.grant for each in tenants.values()) + draw(SIZES), tenants


@given(cards())
def test_no_more_is_given_than_there_is_and_stopping_the_victims_honours_every_grant(card):
    room, tenants = card
    division = divide(room, tenants)
    most = sum(max(division.terms[key].limit, each.held) for key, each in tenants.items())
    assert most <= max(room, sum(each.held for each in tenants.values()))
    assert all(division.terms[key].limit <= each.ceiling for key, each in tenants.items())
    assert all(tenants[key].held > tenants[key].grant for key in division.victims)

    left = {key: each for key, each in tenants.items() if key not in division.victims}
    after = divide(room, left)
    assert not after.short
    assert all(after.terms[key].limit >= min(each.held + each.owed, each.grant) for key, each in left.items())
