"""Say from its small files whether a model runs, on how many GPUs, with how many KV tokens and which parsers."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from kvbaton.checkpoint.checkpoint import Checkpoint, open_checkpoint
from kvbaton.checkpoint.draft import can_use_mtp, has_mtp_head
from kvbaton.checkpoint.preflight import WorkerReport
from kvbaton.checkpoint.weight_files import check_published, is_downloaded
from kvbaton.config.flags import add_flags
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import ServeSettings, TokenizerSettings, WorkerSettings

from ..errors import StartupError
from .layout import free_gpu_memory, inherit, share_devices, with_default_roles, worker_roles
from .service import load_settings

_GIB, _MIB = 1 << 30, 1 << 20
_USUAL_GPU_GIB = 79.0  # what is free on an idle GPU of 80 GB
_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".gguf"
_ENOUGH_GPUS = 1024
_TP_SIZES = 1, 2, 4, 8  # on one node
_NODE_GPUS, _NODE_COUNTS = _TP_SIZES[-1], (2, 4, 8)
_DP_STEP_TOKENS = 16384


class Layout(NamedTuple):
    """Workers on some devices."""

    gpus: int
    reports: dict[str, WorkerReport]  # by role

    @property
    def fits(self) -> bool:
        return all(each.kv_tokens != 0 for each in self.reports.values())

    @property
    def serving(self) -> WorkerReport:
        """Of the workers that hold running requests."""
        return [*self.reports.values()][-1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServeSettings)
    parser.add_argument(
        "--gpu-memory-gib",
        type=_gib,
        metavar="X",
        help="plan for GPUs with this much free, not this machine's",
    )


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    checkpoint = open_checkpoint(settings := load_settings(ServeSettings, args), weights=False)
    gpus = free_gpu_memory()
    if checkpoint.commit:
        check_published(settings.model, checkpoint.folder, checkpoint.config)
    elif any(path.suffix in _WEIGHT_SUFFIXES for path in checkpoint.folder.iterdir()):
        checkpoint.weight_files()
    gib = args.gpu_memory_gib or (min(gpus) / 1024 if gpus else _USUAL_GPU_GIB)
    planned = replace(settings, device="auto")
    # The worker goes first, since its refusals say most.
    whole = _lay_out(_with_sizes(planned, "unified", 1), checkpoint, [int(gib * 1024)]).serving
    facts = _model_facts(checkpoint, whole) | _api_facts(settings, checkpoint)
    usable = [int(gib * 1024)] * _ENOUGH_GPUS if args.gpu_memory_gib else gpus
    asked = _lay_out(with_default_roles(settings, checkpoint.generates, usable), checkpoint, usable)
    print(f"{settings.model} is supported.")
    for name, value in facts.items():
        print(f"  {name:12}{value}")
    print(f"\nOn GPUs with {gib:g} GiB free each:")
    _print_layouts(planned, checkpoint, gib)
    among = "those" if args.gpu_memory_gib else f"this machine's {len(gpus)}"
    where = f"{asked.gpus} of {among} GPUs" if asked.gpus else "this machine's CPU"
    print(f"\nWith these flags, on {where}, it {_outcome(asked)}.")
    return int(bool(asked.gpus and not asked.fits and not args.gpu_memory_gib))


def _outcome(layout: Layout) -> str:
    report = layout.serving
    if layout.fits:
        return "fits" + f", with {_tokens(report.kv_tokens)} KV tokens" * bool(report.kv_tokens)
    return (
        f"does not fit: each worker or rank holds {_size(report.weight_bytes)} of weights as {report.held_as}"
    )


def before_download(settings: ServeSettings, checkpoint: Checkpoint) -> None:
    """Refuse what `serve` would refuse later. The size of a step is an estimate, so only the weights must fit."""
    settings = with_default_roles(settings, checkpoint.generates, gpus := free_gpu_memory())
    layout = _lay_out(settings, checkpoint, gpus)
    _api_facts(settings, checkpoint)
    if not layout.gpus:
        return
    roles = worker_roles(settings)
    for role, share in zip(roles, share_devices(settings, roles, gpus), strict=True):
        report, free, count = layout.reports[role], share["device_memory_mib"] * _MIB, share["device_workers"]
        if count * report.weight_bytes > free:
            raise StartupError(
                f"the weights need {count} x {_size(report.weight_bytes)} as {report.held_as} on a GPU that "
                f"has {_size(free)} free; `kvbaton check {settings.model}` lists the layouts that fit"
            )


def _lay_out(settings: ServeSettings, checkpoint: Checkpoint, gpus: list[int]) -> Layout:
    """As `serve` would place its workers. gpus: the free MiB of each."""
    roles, reports, used = worker_roles(settings), {}, set[int]()
    for role, share in zip(roles, share_devices(settings, roles, gpus), strict=True):
        worker = inherit(WorkerSettings, settings, role=role, kvstore="", **share)
        if worker.device.startswith("cuda") and not worker.device_memory_mib:
            raise StartupError(f"--device {worker.device} is not available: there are {len(gpus)} GPUs")
        if worker.device_memory_mib:
            first = int(worker.device.partition(":")[2])
            used.update(range(first, first + ParallelSizes.of(worker).ranks))
        if role not in reports:
            reports[role] = _part("worker")(
                worker, checkpoint, (worker.device_memory_mib or 0) * _MIB or None
            )
    return Layout(len(used), reports)


def _with_sizes(settings: ServeSettings, kind: str, tp: int) -> ServeSettings:
    """One unified worker, or a prefill and a decode worker, with this tp size."""
    split = int(kind != "unified")
    sizes: dict[str, Any] = dict.fromkeys(("prefill_pp", "prefill_dp", "decode_dp", "unified_dp"), 1)
    sizes |= dict.fromkeys(("prefill_tp", "decode_tp"), tp if split else 1)
    return replace(
        settings, prefill=split, decode=split, unified=1 - split, unified_tp=1 if split else tp, **sizes
    )


def _layouts(
    settings: ServeSettings, checkpoint: Checkpoint, gib: float, obstacles: list[str]
) -> Iterator[tuple[Layout, str, str]]:
    """Those that fit, with their names and flags, up to the first tp size at which the whole context does."""
    for tp in _TP_SIZES:
        ranks = f"--prefill-tp {tp} --decode-tp {tp}" if tp > 1 else "--prefill 1 --decode 1"
        choices = [("unified", tp, "--unified 1" + f" --unified-tp {tp}" * (tp > 1))]
        if checkpoint.generates:
            choices.append(("split", 2 * tp, ranks))
        found = []
        try:
            for kind, count, flags in choices:
                layout = _lay_out(_with_sizes(settings, kind, tp), checkpoint, [int(gib * 1024)] * count)
                found.append((layout, kind, flags))
                if not found[0][0].fits:  # then neither will a split one
                    break
        except StartupError as error:  # the model cannot be divided so
            obstacles.append(f"With a tp size of {tp}: {error}.")
            continue
        yield from (each for each in found if each[0].fits)
        if _holds_context(found[0][0].serving, checkpoint):
            return


def _print_layouts(settings: ServeSettings, checkpoint: Checkpoint, gib: float) -> None:
    obstacles: list[str] = []
    if layouts := sorted(_layouts(settings, checkpoint, gib, obstacles), key=lambda each: each[0].gpus):
        print(f"  {'GPUS':6}{'KV TOKENS':18}{'LAYOUT':10}FLAGS OF SERVE")
    else:
        print(f"  No worker of up to {_NODE_GPUS} GPUs holds it.", *obstacles[:1])
    for layout, kind, flags in layouts:
        print(f"  {layout.gpus:<6}{_tokens(layout.serving.kv_tokens):17} {kind:10}{flags}")
    if any(_holds_context(layout.serving, checkpoint) for layout, _, _ in layouts):
        return
    if across := list(_across_nodes(settings, checkpoint, gib)):
        print(f"\nOne worker on nodes of {_NODE_GPUS} such GPUs:")
        print(f"  {'GPUS':6}{'KV TOKENS':24}{'ROLES':10}FLAGS OF WORKER")
    elif not layouts:
        print("  Try larger GPUs with --gpu-memory-gib, or a quantized checkpoint or --weight-dtype.")
    for worker, report in across:
        tokens = _tokens(report.kv_tokens) + f" x {worker.dp}" * (worker.dp > 1)
        sizes = {name: size for name in ("nnodes", "tp", "pp", "dp") if (size := getattr(worker, name)) > 1}
        if worker.chunk_tokens:
            sizes["chunk-tokens"] = worker.chunk_tokens
        gpus, roles = ParallelSizes.of(worker).ranks, "prefill" if worker.pp > 1 else "any"
        print(f"  {gpus:<6}{tokens:23} {roles:9}", *(f"--{name} {size}" for name, size in sizes.items()))


def _across_nodes(
    settings: ServeSettings, checkpoint: Checkpoint, gib: float
) -> Iterator[tuple[WorkerSettings, WorkerReport]]:
    """The workers that fit, up to the first number of nodes at which a decode worker holds the whole context."""
    for nodes in _NODE_COUNTS:
        gpus, enough = nodes * _NODE_GPUS, False
        decode = inherit(WorkerSettings, settings, role="decode", kvstore="", nnodes=nodes)
        for worker in (
            replace(decode, tp=_NODE_GPUS, pp=nodes, role="prefill"),
            replace(decode, tp=gpus),
            replace(decode, tp=_NODE_GPUS, dp=nodes),
            # The experts of a rank take the chunks of all DP ranks at once.
            replace(decode, dp=gpus, chunk_tokens=settings.chunk_tokens or _DP_STEP_TOKENS // gpus),
        ):
            with suppress(StartupError):  # the model cannot be divided so
                if (report := _part("worker")(worker, checkpoint, int(gib * _GIB))).kv_tokens:
                    enough |= worker.pp == 1 and _holds_context(report, checkpoint)
                    yield worker, report
        if enough:
            return


def _holds_context(report: WorkerReport, checkpoint: Checkpoint) -> bool:
    return report.kv_tokens is None or report.kv_tokens >= checkpoint.context_length


def _tokens(tokens: int | None) -> str:
    return "none needed" if tokens is None else f"about {round(tokens, 2 - len(str(tokens))):,}"


def _size(count: float) -> str:
    unit, name = (_GIB, "GiB") if count >= _GIB else (_MIB, "MiB") if count >= _MIB else (1024, "KiB")
    return f"{count / unit:,.1f} {name}"


def _model_facts(checkpoint: Checkpoint, report: WorkerReport) -> dict[str, str]:
    config, cache = checkpoint.config, report.backends["cache"]
    model = (config.get("architectures") or [config["model_type"]])[0]
    if report.backends["attention"] == "transformers":
        model += ", run from its transformers class: slower, and checked once more when it loads"
    weights = f"{_size(report.weight_bytes)} as {report.held_as}"
    if not (checkpoint.commit or is_downloaded(checkpoint.folder, config)):
        weights += "; they are not in the folder"
    sizes = [f"{_size(report.token_bytes)} a token"] * bool(report.token_bytes)
    sizes += [f"up to {_size(report.request_bytes)} a request"] * bool(report.request_bytes)
    facts = {"model": model, "weights": weights, "context": f"{checkpoint.context_length:,} tokens"}
    facts["KV cache"] = ", ".join([cache, *sizes])
    facts["inputs"] = "text, images" if checkpoint.vision else "text, audio" if checkpoint.audio else "text"
    if method := report.backends.get("speculation"):
        facts["speculation"] = method
    elif has_mtp_head(checkpoint.text_config) and can_use_mtp(checkpoint.text_config):
        facts["speculation"] = "off; its config has a head for --speculate mtp"
    return facts


def _api_facts(settings: ServeSettings, checkpoint: Checkpoint) -> dict[str, str]:
    """A folder with neither weights nor a vocabulary is a config to try, so that it cannot tokenize is no fault."""
    servable = checkpoint.commit or is_downloaded(checkpoint.folder, checkpoint.config)
    own = inherit(TokenizerSettings, settings, scheduler="")
    return _part("tokenizer")(own, checkpoint, needs_tokenizer=bool(servable))


def _part(service: str) -> Any:
    """A service's own check. Shared code imports no service."""
    return entry_points(group="kvbaton.checks")[service].load()


def _gib(text: str) -> float:
    if not 0.01 <= (size := float(text)) <= 1e6:
        raise argparse.ArgumentTypeError(f"must be a size in GiB, not {text}")
    return size
