import pytest

from tests.tokenizer.scripted import serving


@pytest.fixture
async def door():
    async with serving() as door:
        yield door
