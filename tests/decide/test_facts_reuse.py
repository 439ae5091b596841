import pytest

from tests.decide.paper_cluster import PaperCluster


@pytest.mark.parametrize(("method", "is_read_again"), [("ngram", False), ("mtp", True)])
def test_the_model_is_read_again_if_stored_facts_show_no_layers_for_mtp(monkeypatch, method, is_read_again):
    cluster = PaperCluster({"L40S": 2}, replicas=1)
    monkeypatch.undo()  # From here on, facts come from a stored revision or a Job.
    cluster.run(1, engine={"speculative": {"method": method}})
    assert ("is reading the model" in str(cluster.status["conditions"])) == is_read_again
    assert cluster.ready()[1] == 1
