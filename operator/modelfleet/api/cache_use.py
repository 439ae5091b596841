"""What the operator tells a downloading pod about the other users of its cache claim."""

from datetime import datetime

from modelfleet.api.base import Record
from modelfleet.api.identity import GROUP

CACHE_USE_ANNOTATION = f"{GROUP}/cache-in-use"


class CacheUse(Record):
    since: datetime
    """When the download's container started, by its node's clock. The list was made after that."""
    paths: list[str]
    """The paths on the claim that pods and services use. An empty one is the whole claim."""

    def covers(self, folder: str) -> bool:
        """Say whether a folder is in use, holds something that is, or lies in something that is."""
        return any(
            not path or f"{folder}/".startswith(f"{path}/") or path.startswith(f"{folder}/")
            for path in self.paths
        )
