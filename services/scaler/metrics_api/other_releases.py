"""Reads a signal of another release from that release's own scaler."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

# The chart's Service and metrics port.
URL = "http://{release}-scaler.{namespace}.svc:9090/metrics"
CALL_SECONDS = 3.0
_MOST_BYTES = 4096


async def read_signal(namespace: str, release: str, signal: str) -> float | None:
    """None if that scaler cannot measure it. The two names must be DNS labels."""
    url = URL.format(namespace=namespace, release=release)
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(CALL_SECONDS), raise_for_status=True) as session,
        session.get(url, params={"name[]": signal}, allow_redirects=False) as response,
    ):
        page = b""
        async for chunk in response.content.iter_any():
            if len(page := page + chunk) > _MOST_BYTES:
                raise ValueError("its answer is too long for one signal")
    samples = (each for family in text_string_to_metric_families(page.decode()) for each in family.samples)
    return next((each.value for each in samples if each[:2] == (signal, {"release": release})), None)
