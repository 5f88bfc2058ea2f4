from contextlib import nullcontext
from itertools import product

import pytest

from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.worker.backends import Platform, resolve

USUAL = Platform(
    "Model",
    True,
    "full",
    True,
    gpu=False,
    attention_backends=("torch",),
    has_triton=True,
    has_nixl=True,
    ucx_tls="",
)
ATTENTIONS, CACHES = ["triton", "torch", "transformers"], ["full", "window", "recurrent", "latent", "sparse"]
# Every pairing that works, the default first. "own" is triton on a GPU and torch on a CPU.
WORKS = {
    "full": (USUAL, [("own", "full"), ("transformers", "full")]),
    "window": (
        USUAL._replace(layers="window"),
        [("own", "window"), ("own", "full"), ("transformers", "full")],
    ),
    **{kind: (USUAL._replace(layers=kind), [("own", kind)]) for kind in ("recurrent", "latent", "sparse")},
    "vision": (USUAL._replace(plain=False), [("own", "full")]),
    "encoder": (USUAL._replace(plain=False, layers="none"), [("own", "none")]),
    "foreign": (USUAL._replace(native=False), [("transformers", "full")]),
}


def choose(platform, **flags):
    return resolve(WorkerSettings(model="m", kvstore="k:1", **flags), platform)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("model", WORKS)
def test_every_pairing_of_attention_and_cache(model, gpu):
    platform, works = (
        WORKS[model][0]._replace(gpu=gpu, attention_backends=("triton" if gpu else "torch",)),
        WORKS[model][1],
    )
    works = [(attention.replace("own", "triton" if gpu else "torch"), cache) for attention, cache in works]
    for asked in product(["auto", *ATTENTIONS], ["auto", *CACHES]):
        flags = dict(zip(("attention", "cache"), asked, strict=True))
        if fitting := [
            pair for pair in works if all(a in ("auto", b) for a, b in zip(asked, pair, strict=True))
        ]:
            chosen = choose(platform, **flags)
            assert (chosen["attention"], chosen["cache"]) == tuple(zip(asked, fitting[0], strict=True))
            continue
        with pytest.raises(StartupError, match="cannot work") as caught:
            choose(platform, **flags)
        for advice in str(caught.value).partition("; ")[2].removesuffix(" would").split(" or "):
            flag, value = advice.removeprefix("--").split()
            assert choose(platform, **flags | {"cache": "auto", flag: value})


@pytest.mark.parametrize(
    ("changes", "ucx_works"),
    [
        ({}, True),
        ({"has_nixl": False}, False),
        ({"ucx_tls": "tcp"}, True),
        *(({"gpu": True, "ucx_tls": tls}, True) for tls in ("", "all", "rc, CUDA_COPY", "^tcp")),
        *(({"gpu": True, "ucx_tls": tls}, False) for tls in ("rc,tcp", "^cuda")),
    ],
)
def test_every_transport(changes, ucx_works):
    platform = USUAL._replace(**changes)
    assert choose(platform)["transport"] == ("auto", "ucx" if ucx_works else "grpc")
    assert choose(platform, transport="grpc")["transport"] == ("grpc", "grpc")
    if ucx_works:
        assert choose(platform, transport="ucx", rdma_device="mlx5_0")["transport"] == ("ucx", "ucx")
        return
    with pytest.raises(StartupError, match=r"(NIXL|UCX_TLS).*--transport grpc would"):
        choose(platform, transport="ucx")
    with pytest.raises(StartupError, match="--rdma-device needs UCX"):
        choose(platform, rdma_device="mlx5_0")


@pytest.mark.parametrize(("formats", "shown"), [(("fp8",), "fp8"), (("nvfp4", "fp8"), "nvfp4+fp8")])
def test_a_stored_fp8_is_shown_and_needs_a_gpu_that_has_it(formats, shown):
    stored = USUAL._replace(stored_formats=formats)
    assert choose(stored)["weight_dtype"] == ("auto", shown)
    with pytest.raises(StartupError, match="compute capability"):
        choose(stored._replace(gpu=True, has_fp8=False))
    with pytest.raises(StartupError, match="FP8 cannot work"):
        choose(stored._replace(native=False))


def test_what_no_back_end_can_do():
    with pytest.raises(StartupError, match="--max-adapters 0"):
        choose(USUAL._replace(native=False), max_adapters=1)
    with pytest.raises(StartupError, match="--device cpu"):
        choose(USUAL._replace(gpu=True, has_triton=False))


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ({"tp": 2}, {"encoder", "foreign"}),
        ({"tp": 2, "attention": "transformers"}, set(WORKS)),
        ({"speculate": "draft"}, {"encoder", "foreign"}),
        ({"speculate": "mtp"}, {"encoder", "foreign"}),
        ({"speculate": "ngram"}, set()),
        ({"layerwise_tokens": 64, "tp": 2}, {"encoder", "foreign"}),
        ({"layerwise_tokens": 64, "dp": 2}, set(WORKS)),
        ({"weight_dtype": "fp8"}, {"encoder", "foreign"}),
        ({"kv_dtype": "fp8"}, {"encoder", "foreign", "latent", "sparse"}),
    ],
)
def test_options_are_refused_where_they_cannot_work(flags, refused):
    for model, (platform, _) in WORKS.items():
        with pytest.raises(StartupError, match="cannot work") if model in refused else nullcontext():
            choose(platform, **flags)
