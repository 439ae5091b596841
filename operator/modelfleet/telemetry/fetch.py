"""Fetches a page over HTTP, within a limit of time and of size."""

import aiohttp

LARGEST_PAGE_BYTES = 4 * 2**20
# Each HTTP chunk takes time to read, so a page may have one for each so many bytes of its limit.
_BYTES_PER_CHUNK = 256


async def fetch_text(
    session: aiohttp.ClientSession, url: str, timeout_seconds: float, largest_bytes: int = LARGEST_PAGE_BYTES
) -> str | None:
    """Return the page's text, or None if it is late, too large, or anything but a 200."""
    body, chunks, timeout = bytearray(), 0, aiohttp.ClientTimeout(total=timeout_seconds)
    try:
        async with session.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                return None
            async for chunk, _ in response.content.iter_chunks():
                body += chunk
                chunks += 1
                if max(len(body), chunks * _BYTES_PER_CHUNK) > largest_bytes:
                    return None
    except (aiohttp.ClientError, TimeoutError):
        return None
    return body.decode(errors="replace")
