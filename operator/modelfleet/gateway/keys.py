"""Reads API keys from a mounted Secret. Each file holds one key, and its name is the key's name."""

import asyncio
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import yaml

from modelfleet.gateway.errors import Refusal, RequestOutcome

_RELOAD_SECONDS = 1
_SCOPE = re.compile(r"\*|[a-z0-9][-a-z0-9]*(/[a-z0-9][-a-z0-9.]*)?")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Key:
    name: str
    scopes: frozenset[str]

    def allows(self, namespace: str, service: str) -> bool:
        return not self.scopes.isdisjoint(("*", namespace, f"{namespace}/{service}"))

    def allows_some_of(self, namespace: str) -> bool:
        return any(scope.partition("/")[0] in ("*", namespace) for scope in self.scopes)


ANYONE = Key("", frozenset("*"))


def parse_keys(entries: Mapping[str, bytes]) -> tuple[dict[bytes, Key], list[str]]:
    """Return the keys by their digest, and a message for each entry left out. No message quotes an entry."""
    keys: dict[bytes, Key] = {}
    problems = []
    for name, text in sorted(entries.items()):
        try:
            secret, scopes = _parse_entry(text)
        except ValueError as error:
            problems.append(f"The key {name} is ignored: {error}.")
            continue
        first = keys.setdefault(_digest(secret), Key(name, scopes))
        if first.name != name:
            problems.append(f"The key {name} is ignored: it has the same value as {first.name}.")
    return keys, problems


def _parse_entry(text: bytes) -> tuple[str, frozenset[str]]:
    try:
        # This loader makes only strings, so a key of digits and a namespace named `no` stay as written.
        entry = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("it is not YAML (a * needs quotes)") from None
    if not isinstance(entry, dict) or entry.keys() != {"key", "allow"}:
        raise ValueError("it must have the fields `key` and `allow`, and no other")
    secret, scopes = entry["key"], entry["allow"]
    if not isinstance(secret, str) or not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("`key` must be printable ASCII with no spaces")
    if not isinstance(scopes, list) or not all(isinstance(s, str) and _SCOPE.fullmatch(s) for s in scopes):
        raise ValueError('`allow` must be a list of NAMESPACE, NAMESPACE/SERVICE or "*"')
    return secret, frozenset(scopes)


def _digest(secret: str) -> bytes:
    """Hash a key, so that the time taken to look it up tells nothing about it."""
    return sha256(secret.encode(errors="surrogateescape")).digest()


class Keyring:
    """Holds a folder's keys. With no folder anyone may call, and with an empty or missing one no one may."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._entries: dict[str, bytes] | None = None
        self._keys: dict[bytes, Key] = {}

    def identify(self, authorization: str) -> Key:
        """Return the key that an Authorization header carries, or raise a Refusal."""
        if self._folder is None:
            return ANYONE
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() == "bearer" and (key := self._keys.get(_digest(secret.strip()))):
            return key
        message = "The API key is missing or unknown. Send the header `Authorization: Bearer KEY`."
        raise Refusal(401, "invalid_api_key", message, RequestOutcome.UNAUTHORIZED)

    async def keep_reloading(self) -> None:
        while self._folder:
            await asyncio.sleep(_RELOAD_SECONDS)
            await asyncio.to_thread(self.reload)

    def reload(self) -> None:
        if self._folder is None or (entries := _read_entries(self._folder)) == self._entries:
            return
        self._entries = entries
        self._keys, problems = parse_keys(entries)
        for problem in problems:
            log.warning("%s", problem)
        if self._keys:
            log.info("Loaded %d API keys", len(self._keys))
        else:
            log.warning("The keys Secret is missing or has no valid key, so every request is refused")


def _read_entries(folder: Path) -> dict[str, bytes]:
    entries = {}
    # The kubelet's own files start with two dots, which no key of a Secret may.
    for path in folder.glob("*"):
        if not path.name.startswith(".."):
            try:
                entries[path.name] = path.read_bytes()
            except OSError:
                continue  # It was removed just now.
    return entries
