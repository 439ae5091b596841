from modelfleet.api.identity import ServiceKey
from modelfleet.rollout.turns import Turns, Update

A, B, C = (ServiceKey("default", name) for name in "abc")


def test_no_turn_is_given_until_every_service_has_been_heard():
    turns = Turns([A, B])
    assert turns.record(B, Update.DUE) is None
    assert turns.record(A, Update.DUE) == A


def test_an_update_under_way_holds_up_the_rest_also_after_a_restart():
    turns = Turns([A, B, C])
    assert [turns.record(*news) for news in ((A, Update.DUE), (B, Update.UNDER_WAY), (C, None))] == [None] * 3
    assert turns.record(B, None) == A


def test_a_deleted_service_gives_up_its_turn():
    turns = Turns([A, B])
    turns.record(B, Update.DUE)
    turns.record(A, Update.DUE)
    assert turns.record(A, None) == B
