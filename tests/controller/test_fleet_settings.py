"""Chart values that change what the operator does to every service."""

from e2e.cluster.host import wait_for
from tests.controller.harness import condition, revision_of
from tests.controller.test_undo import crashed


def test_rolling_updates_go_one_at_a_time_and_stop_at_a_bad_image(namespace, operator):
    first, second = (revision_of(namespace.serve(name=name)) for name in ("a", "b"))

    def chart(tag):
        return operator.restarted(engineUpdates="rolling", image={"registry": "registry.test", "tag": tag})

    with chart("bad"):
        namespace.set_container(namespace.new_pod(name="a"), {}, **crashed())
        namespace.state("RolledBack", "a")
        status = namespace.status_when(lambda s: condition(s, "UpToDate")["status"] == "False", "b")
        assert "one at a time" in condition(status, "UpToDate")["message"]
        namespace.until_replicas({first: 1, second: 1})

        operator.stop()
        operator.start(engineUpdates="rolling", image={"registry": "registry.test", "tag": "good"})
        for name in ("a", "b"):
            namespace.new_pod(name=name)
            wait_for("one update alone", lambda: len(namespace.replicas()) == 3)
            assert namespace.start_pod(name)["spec"]["containers"][0]["image"].endswith(":good")
        wait_for("both to be updated", lambda: not {first, second} & namespace.replicas().keys())
    assert not namespace.items("jobs")
