"""The chart's values, as far as the operator and the offline commands read them."""

from pydantic import Field

from modelfleet.api.base import Record
from modelfleet.api.spec import RuntimeName

VERSION = "0.1.0"


class Images(Record):
    registry: str = ""
    tag: str = ""


class RuntimeSettings(Record):
    image: str = ""


class Hub(Record):
    endpoint: str = ""


class Settings(Record):
    image: Images = Field(default_factory=Images)
    default_runtime: RuntimeName = "bundled"
    runtimes: dict[str, RuntimeSettings] = Field({})
    hub: Hub = Field(default_factory=Hub)

    def own_image(self, name: str) -> str:
        """One of the images that `make images` builds."""
        registry = self.image.registry.rstrip("/") or "localhost"
        return f"{registry}/modelfleet-{name}:{self.image.tag or VERSION}"
