"""An OpenAI-compatible endpoint: its address, its login and its refusals."""

import ipaddress
import json
import urllib.request
from dataclasses import dataclass, field, replace
from typing import Self

import aiohttp
from yarl import URL

from modelfleet.api.base import Json
from modelfleet.measure.errors import MeasureError

_MESSAGE_CHARACTERS = 300
_LIST_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True)
class OpenAiEndpoint:
    url: str
    """The base URL, such as http://host:8000/v1, with no slash at its end."""
    model: str
    api_key: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)

    @classmethod
    def from_user(cls, url: str, model: str | None, api_key: str | None) -> Self:
        """Check what the user gave. The URL may lack /v1 or end in a route. Proxy variables are followed."""
        try:
            parsed = URL(url.strip())
        except ValueError as error:
            raise MeasureError(f"the URL is not valid ({error}). Give one like http://host:8000/v1") from None
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise MeasureError("the URL must start with http:// or https://, like http://host:8000/v1")
        if parsed.user or parsed.password or parsed.query:
            raise MeasureError("the URL must hold no login or query. Give a key in OPENAI_API_KEY.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise MeasureError("the API key holds a character that a header can't carry")
        path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        return cls(str(parsed.with_path(path)), model or "", key or None, proxy_for(parsed))

    def session(self) -> aiohttp.ClientSession:
        """Open a session with no cap on connections or time, which would look like the server's queue."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            proxy=self.proxy,
        )

    def gateway_namespace(self, card: Json) -> str | None:
        """Return the namespace if this is modelfleet's gateway, whose URL and model cards both name it."""
        owner = card.get("owned_by")
        return owner if URL(self.url).path.endswith(f"/{owner}/v1") else None

    def unreachable(self, error: Exception) -> MeasureError:
        return MeasureError(f"cannot reach {self.url}: {str(error) or 'timed out'}")

    def misaddressed(self, status: int, message: str) -> MeasureError | None:
        """Return an error if this refusal means a wrong key, URL or model, so that no request can work."""
        if status in (401, 403):
            return MeasureError(f"{self.url} refused the API key ({message}). Set OPENAI_API_KEY.")
        if status in (404, 405) or 300 <= status < 400:
            return MeasureError(
                f"{self.url} answered {message} Check the model's name, and that the URL ends in /v1."
            )
        return None


def proxy_for(url: URL) -> str | None:
    host = url.host or ""
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = host == "localhost"
    if is_local or urllib.request.proxy_bypass(host):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def refusal_text(status: int, body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        document = json.loads(text)
        fault = document.get("error") or document.get("detail") or document
        text = str(fault["message"] if isinstance(fault, dict) else fault)
    except (ValueError, AttributeError, KeyError):
        pass
    return f"HTTP {status}: {' '.join(text.split())[:_MESSAGE_CHARACTERS].rstrip('.') or 'no message'}."


async def list_models(endpoint: OpenAiEndpoint) -> list[Json]:
    """Return the endpoint's model cards, or none if it answers but keeps no list."""
    try:
        async with (
            endpoint.session() as session,
            session.get(f"{endpoint.url}/models", timeout=_LIST_TIMEOUT, allow_redirects=False) as response,
        ):
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise endpoint.unreachable(error) from None
    if response.status == 401 and (fault := endpoint.misaddressed(401, refusal_text(401, body))):
        raise fault
    try:
        return [card for card in json.loads(body)["data"] if isinstance(card["id"], str)]
    except (ValueError, KeyError, TypeError):
        return []


async def model_card(endpoint: OpenAiEndpoint) -> Json:
    return next((one for one in await list_models(endpoint) if one["id"] == endpoint.model), {})


async def with_model(endpoint: OpenAiEndpoint) -> OpenAiEndpoint:
    """Check that the endpoint answers. If no model was named and it has only one, fill that in."""
    names = [card["id"] for card in await list_models(endpoint)]
    if endpoint.model:
        return endpoint
    if len(names) != 1:
        raise MeasureError(f"name the model with --model. {endpoint.url} lists {', '.join(names) or 'none'}.")
    return replace(endpoint, model=names[0])
