from types import SimpleNamespace

from modelfleet.api.identity import ServiceKey
from modelfleet.controller.kube import connect
from modelfleet.controller.observe import observe
from modelfleet.controller.watches import resync
from tests.controller.harness import ON_CPU


async def test_a_resync_finds_missed_changes_and_leaves_settled_services_alone(namespace, operator):
    namespace.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    namespace.apply(ON_CPU)
    namespace.state("NameConflict")  # A state in which nothing moves by itself.
    key, gone = ServiceKey(namespace.name, "chat"), ServiceKey(namespace.name, "gone")

    async with connect(operator.kubeconfig) as kube:
        _, fingerprint = await observe(kube, key)
        reconciler = SimpleNamespace(fingerprints={key: fingerprint, gone: fingerprint})
        woken = set()
        await resync(kube, woken, reconciler)
        assert woken == {gone}

        namespace.kubectl("label", "mfs/chat", "changed=yes")
        await resync(kube, woken, reconciler)
        assert woken == {gone, key}
