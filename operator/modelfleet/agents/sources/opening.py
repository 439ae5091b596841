"""Opens a source with its own client. Each is slow to import, so only the one in use is."""

from modelfleet.agents.sources.remote import RemoteFiles, trust_private_ca
from modelfleet.api.source import BucketSource, RegistrySource, RemoteSource


def open_source(source: RemoteSource) -> RemoteFiles:
    trust_private_ca()
    if isinstance(source, BucketSource):
        from modelfleet.agents.sources.bucket import BucketFolder

        return BucketFolder(source)
    if isinstance(source, RegistrySource):
        from modelfleet.agents.sources.artifact import Artifact

        return Artifact(source)
    from modelfleet.agents.sources.hub import HubRepository

    return HubRepository(source)
