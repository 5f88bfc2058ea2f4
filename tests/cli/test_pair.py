import pytest

from kvbaton.cli.pair import lay_out
from kvbaton.errors import StartupError
from kvbaton.settings import PairSettings


def workers(gpus, **changes):
    usual = {"model": "m", "kvstore": "a:1", "id": "pod", "port": 50, "metrics_port": 90, "device": "cuda"}
    return [member.settings for member in lay_out(PairSettings(**usual | changes), gpus)]


def test_one_card_is_divided_by_role():
    decode, prefill = workers([80_000])
    assert (decode.id, decode.port, decode.metrics_port, decode.pool_share) == ("pod/decode", 50, 90, 0.8)
    assert (prefill.id, prefill.port, prefill.metrics_port, prefill.pool_share) == (
        "pod/prefill",
        51,
        91,
        0.2,
    )
    assert {(each.device, each.device_workers, each.device_memory_mib) for each in (decode, prefill)} == {
        ("cuda:0", 2, 80_000)
    }


def test_two_cards_give_one_each():
    assert [(each.device, each.pool_share) for each in workers([80_000, 80_000])] == [
        ("cuda:0", 1),
        ("cuda:1", 1),
    ]


def test_it_needs_a_port():
    with pytest.raises(StartupError, match="--port"):
        workers([], port=0)
