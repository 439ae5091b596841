import pytest

from e2e.service import on_cpu


@pytest.mark.slow  # test_operator_outage.py deletes a service while the operator is stopped.
def test_deleting_a_service_removes_its_children_and_spares_its_neighbour(service_named):
    first, second = (service_named(name).apply(on_cpu()) for name in ("first", "second"))
    first.wait_until_it_answers()
    second.wait_until_it_answers()

    first.delete_and_see_the_children_go()

    assert "Paris" in second.ask("What is the capital of France?")
