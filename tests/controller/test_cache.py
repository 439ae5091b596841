from modelfleet.api import kinds
from modelfleet.api.identity import ServiceKey
from modelfleet.api.names import NAME_ANNOTATION, SERVICE_LABEL
from modelfleet.controller.cache import ObjectCache, service_of

KEY = ServiceKey("default", "chat")


def pod(version, name="a", **more):
    meta = {"namespace": "default", "name": name, "labels": {SERVICE_LABEL: "chat"}}
    return {"metadata": meta | {"resourceVersion": str(version)} | more}


def test_an_object_never_goes_back_to_an_older_version():
    cache = ObjectCache()
    assert [cache.put(kinds.PODS, pod(version)) for version in (10, 9, 10)] == [True, False, False]
    assert cache.objects(KEY)[kinds.PODS] == [pod(10)]


def test_a_slow_answer_does_not_bring_a_deleted_object_back_but_a_new_one_of_its_name_counts():
    cache = ObjectCache()
    cache.drop(kinds.PODS, pod(11)["metadata"])
    cache.forget_old_deletions()
    assert not cache.put(kinds.PODS, pod(10))
    assert cache.put(kinds.PODS, pod(12))
    assert not cache.drop(kinds.PODS, pod(11)["metadata"])


def test_a_direct_read_removes_what_it_did_not_find_but_not_what_arrived_meanwhile():
    cache = ObjectCache()
    cache.put(kinds.PODS, pod(1, "gone"))
    before = cache.versions(KEY)
    cache.put(kinds.PODS, pod(3, "new"))
    cache.correct(KEY, before, {kinds.PODS: [pod(2, "missed")]})
    assert cache.objects(KEY)[kinds.PODS] == [pod(2, "missed"), pod(3, "new")]


def test_an_annotation_cannot_name_another_service():
    for name in ("other", "../secrets/hf"):
        assert service_of(kinds.PODS, pod(1, annotations={NAME_ANNOTATION: name})["metadata"]) == KEY
