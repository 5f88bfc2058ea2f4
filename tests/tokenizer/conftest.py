import pytest

from tests.tokenizer.scripted import serving


@pytest.fixture
async def api_server():
    async with serving() as api_server:
        yield api_server
