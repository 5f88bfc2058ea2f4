import pytest

from kvbaton.tokenizer.api.responses import journal
from tests.tokenizer.api.responses.kit import replica
from tests.tokenizer.sessions.test_sessions import store


@pytest.fixture
async def records(tmp_path):
    async with store(str(tmp_path / "records.sqlite")) as records:
        yield records


@pytest.fixture
async def pair(records, monkeypatch):
    """Two API servers over one KV store."""
    monkeypatch.setattr(journal, "POLL_SECONDS", 0.01)
    async with replica(records) as first, replica(records) as second:
        yield first, second
