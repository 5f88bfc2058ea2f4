"""Gets the bytes behind the URL of an image or a clip: from the URL itself, or from a host that the operator allows."""

import base64
import binascii
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from kvbaton.errors import StartupError, brief

FETCHED_BYTES = 20 * 2**20
REDIRECTS = 5
_REDIRECTING = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif, audio/*", "Accept-Encoding": "identity"}


class BadMedia(Exception):
    """An image or a clip cannot be used. The message completes a sentence that starts with the part's name."""


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise BadMedia("must be a data: URL in base64, as in data:image/png;base64,...")
    try:
        # Encoders break lines, and some leave the padding out.
        digits = unquote_to_bytes(data).translate(None, b" \t\n\r\v\f").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except (binascii.Error, UnicodeError):
        raise BadMedia("has data whose base64 is not valid") from None


class Fetcher:
    """Downloads from the hosts in --image-hosts."""

    def __init__(self, hosts: str | None) -> None:
        self._allowed = {_host_and_port(entry.strip()) for entry in (hosts or "").split(",") if entry.strip()}

    async def fetch(self, address: str, admit: Callable[[int], None]) -> bytes:
        """Has no time limit of its own. Errors show no more of a URL than its host, since it may be signed."""
        url = self._checked(address, None)
        # A session of its own carries no cookie or connection from one caller to the next.
        async with aiohttp.ClientSession(
            headers=_HEADERS, trust_env=False, auto_decompress=False, timeout=aiohttp.ClientTimeout()
        ) as session:
            for _ in range(REDIRECTS + 1):
                try:
                    async with session.get(url, allow_redirects=False) as response:
                        location = response.headers.get("Location")
                        if response.status not in _REDIRECTING or location is None:
                            return await _body(response, admit)
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    raise BadMedia(
                        f"could not be fetched from {url.raw_host}: {type(error).__name__}"
                    ) from None
                url = self._checked(location, url)
        raise BadMedia(f"redirects too often; the limit is {REDIRECTS} times")

    def _checked(self, address: str, base: URL | None) -> URL:
        """The object that is checked is the one that is fetched, so no second parser can disagree."""
        verb = "is" if base is None else "redirects to"
        try:
            url = URL(address) if base is None else base.join(URL(address))
            host, port = url.raw_host, url.port
        except ValueError:
            raise BadMedia(f"{verb} a URL that is not valid") from None
        if url.scheme not in ("http", "https") or not host:
            raise BadMedia(
                f"{verb} not a data:, http: or https: URL" if base is None else f"{verb} no HTTP URL"
            )
        if (host, port) not in self._allowed and not (
            url.is_default_port() and (host, None) in self._allowed
        ):
            raise BadMedia(f"{verb} a URL on {brief(f'{host}:{port}')}, which is not among the --image-hosts")
        return url


async def _body(response: aiohttp.ClientResponse, admit: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise BadMedia(f"could not be fetched from {response.url.raw_host}: status {response.status}")
    data = bytearray()
    async for chunk in response.content.iter_any():
        admit(len(chunk))
        data += chunk
        if max(len(data), response.content_length or 0) > FETCHED_BYTES:
            raise BadMedia(f"has more bytes than the limit of {FETCHED_BYTES}")
    return bytes(data)


def _host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and not set(entry) & set("/@?#* "):
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise StartupError(f"--image-hosts must list `host` or `host:port`, not {entry!r}")
