"""Chooses the attention back end, the kind of cache and the transport. It does no I/O, and needs no torch."""

from typing import NamedTuple

from kvbaton.checkpoint.draft import speculation_method
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError


class Platform(NamedTuple):
    """What is known of the model and the machine after all overrides, and before any weight loads."""

    architecture: str
    native: bool  # whether it has a family here
    layers: str  # what that family's layers cache: full, window, recurrent, latent, sparse, or none
    plain: bool  # whether it is a text decoder that generates
    gpu: bool
    attention_backends: tuple[str, ...]  # those that run on the device, the default first
    has_triton: bool
    has_nixl: bool
    ucx_tls: str  # the variable UCX_TLS, which limits what UCX may use
    stored_formats: tuple[str, ...] = ()  # of the checkpoint's quantized weights
    has_fp8: bool = True  # whether the device has an FP8 dtype


class Backend(NamedTuple):
    """What a flag asked for, and what that resolved to."""

    requested: str
    effective: str


def resolve(settings: WorkerSettings, platform: Platform) -> dict[str, Backend]:
    """`auto` takes the first that can work. Any other choice is kept, or start-up ends."""
    where = f"{platform.architecture} on a {'GPU' if platform.gpu else 'CPU'}"
    if platform.gpu and not platform.has_triton:
        raise StartupError("a GPU needs Triton, which is not installed; --device cpu would work")
    attentions = list(platform.attention_backends) * platform.native
    if (
        platform.plain
        and (not platform.native or platform.layers in ("full", "window"))
        and not settings.max_adapters
    ):
        attentions.append("transformers")
    if not attentions:
        raise StartupError(
            f"{platform.architecture} has no family here, so it only generates, and with --max-adapters 0"
        )
    attention = _choose("attention", settings.attention, attentions, f"for {where}")
    caches = (
        ["full"]
        if attention.effective == "transformers"
        else [platform.layers, *["full"] * (platform.layers == "window")]
    )
    cache = _choose(
        "cache", settings.cache, caches, f"for {platform.architecture} with {attention.effective} attention"
    )
    obstacle = _ucx_obstacle(platform)
    if settings.rdma_device and (obstacle or settings.transport == "grpc"):
        raise StartupError(f"--rdma-device needs UCX, and {obstacle or '--transport is grpc'}")
    transport = _choose(
        "transport", settings.transport, ["grpc"] if obstacle else ["ucx", "grpc"], f"here, as {obstacle}"
    )
    chosen = {"attention": attention, "cache": cache, "transport": transport}
    ours = attention.effective != "transformers"
    return chosen | _check_options(settings, platform, ours=ours) | _check_dtypes(settings, platform)


def _check_options(settings: WorkerSettings, platform: Platform, *, ours: bool) -> dict[str, Backend]:
    """Returns those that are in use, for the log and `status`."""
    sizes, used = ParallelSizes.of(settings), {}
    if sizes.ranks > 1:
        used["ranks"] = ", ".join(f"{name} {size}" for name, size in sizes._asdict().items())
        used["ranks"] += f", on {settings.nnodes} nodes" * (settings.nnodes > 1)
    if settings.speculate:
        used["speculation"] = speculation_method(settings)
    needs = {
        "several ranks": sizes.ranks > 1,
        "a draft model": used.get("speculation") in ("eagle3", "mtp"),
        "--layerwise-tokens": settings.layerwise_tokens,
        "--side-by-side": settings.side_by_side,
        "--deterministic": settings.deterministic,
        "FP8": settings.kv_dtype == "fp8",
    }
    needs |= {each.upper(): True for each in _weight_formats(settings, platform)}
    for what in (what for what, asked in needs.items() if asked):
        if not ours or platform.layers == "none":
            how = "an encoder" if ours else "run by transformers"
            how += "" if platform.native else ", since it has no family here"
            raise StartupError(f"{what} cannot work for {platform.architecture}, which is {how}")
    if settings.layerwise_tokens and sizes.pp * sizes.dp > 1:
        raise StartupError("--layerwise-tokens cannot work with a pp or dp size above 1; a tp size would")
    # Ranks would need a second communicator, and a draft model relies on the order of steps.
    obstacles = {
        "several ranks": sizes.ranks > 1,
        "--speculate": settings.speculate,
        "--layerwise-tokens": settings.layerwise_tokens,
        "--no-pacing": not settings.pacing,
        "--no-cuda-graphs": not settings.cuda_graphs,
    }
    for what in (what for what, present in obstacles.items() if present and settings.side_by_side):
        raise StartupError(f"--side-by-side cannot work with {what}")
    return {name: Backend(value, value) for name, value in used.items()}


def _weight_formats(settings: WorkerSettings, platform: Platform) -> tuple[str, ...]:
    """Empty if the weights are unquantized."""
    if stored := platform.stored_formats:
        if settings.weight_dtype not in ("auto", stored[0]):
            raise StartupError(
                f"--weight-dtype {settings.weight_dtype} cannot work for a checkpoint in {' and '.join(stored)}; "
                "--weight-dtype auto would"
            )
        return stored
    return () if settings.weight_dtype == "auto" else (settings.weight_dtype,)


def _check_dtypes(settings: WorkerSettings, platform: Platform) -> dict[str, Backend]:
    used = {}
    if weights := _weight_formats(settings, platform):
        used["weight_dtype"] = Backend(settings.weight_dtype, "+".join(weights))
    if settings.kv_dtype == "fp8":
        possible = ["auto"] if platform.layers in ("latent", "sparse") else ["fp8"]
        used["kv_dtype"] = _choose("kv-dtype", "fp8", possible, f"for a {platform.layers} cache")
    if not platform.has_fp8 and "fp8" in (*weights, settings.kv_dtype):
        raise StartupError("FP8 cannot work on this GPU, whose compute capability is below 8.9")
    return used


def _choose(flag: str, requested: str, possible: list[str], where: str) -> Backend:
    if requested != "auto" and requested not in possible:
        others = " or ".join(f"--{flag} {each}" for each in possible if each != "none") or f"--{flag} auto"
        raise StartupError(f"--{flag} {requested} cannot work {where}; {others} would")
    return Backend(requested, possible[0] if requested == "auto" else requested)


def _ucx_obstacle(platform: Platform) -> str | None:
    if not platform.has_nixl:
        return "NIXL is not installed"
    names = {name.strip().lower() for name in platform.ucx_tls.removeprefix("^").split(",")} - {""}
    named = bool(names & {"all", "cuda", "cuda_copy"})
    if platform.gpu and names and named == platform.ucx_tls.startswith("^"):
        return f"UCX_TLS={platform.ucx_tls} leaves UCX no way to reach GPU memory"
    return None
