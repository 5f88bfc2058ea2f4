from testing.served import Served
from tests.e2e.probes import ON_CPU


def test_sessions_outlive_serve_and_a_pause_does_not(tiny, tmp_path):
    def serve():
        return Served(tiny, *ON_CPU, "--unified", 1, environment={"XDG_STATE_HOME": str(tmp_path)})

    with serve() as first:
        options = {"session_id": first.client.open_session(), "max_tokens": 3, "ignore_eos": True}
        first.client.generate([100, 101], **options)
        first.client.pause_generation()
    with serve() as second:
        assert second.client.generate([102], timeout=30, **options).prompt_tokens == 2 + 3 + 1
    assert (tmp_path / "kvbaton/sessions.sqlite").stat().st_mode & 0o777 == 0o600
