"""Runs kvbaton or vLLM on a shape with random weights. Both are context managers."""

import json
import os
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from testing.served import KVBATON, free_port, free_ports, wait_until

from ..shapes import SHAPES, write_model

SETUPS = {
    "default": {"kvbaton": "", "vllm": ""},
    "chunks": {"kvbaton": "--chunk-tokens 512", "vllm": "--max-num-batched-tokens 512"},
    "fp8": {
        "kvbaton": "--weight-dtype fp8 --kv-dtype fp8",
        "vllm": "--quantization fp8 --kv-cache-dtype fp8",
    },
}
CONTEXT_LENGTH = 40960
START_SECONDS, STOP_SECONDS = 480, 15
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    start_seconds: float  # until the first 200 from /health
    process: subprocess.Popen[bytes]


@contextmanager
def kvbaton(
    shape: str, setup: str = "default", flags: Sequence[str] = (), log: Path | None = None
) -> Iterator[Server]:
    http_port, grpc_port = free_ports(2)
    own = f"--unified 1 --random-weights --dtype bfloat16 --context-length {CONTEXT_LENGTH}"
    own += f" --host 127.0.0.1 --http-port {http_port} --grpc-port {grpc_port} {SETUPS[setup]['kvbaton']}"
    with tempfile.TemporaryDirectory() as folder:
        write_model(model := Path(folder, shape), shape)
        command = [*KVBATON, "serve", str(model), *own.split(), *flags]
        with _running(command, http_port, {"XDG_STATE_HOME": folder}, log or Path(folder, "log")) as server:
            yield server


@contextmanager
def vllm(
    command: Sequence[str],
    shape: str,
    setup: str = "default",
    flags: Sequence[str] = (),
    log: Path | None = None,
) -> Iterator[Server]:
    port = free_port()
    own = f"--load-format dummy --host 127.0.0.1 --port {port} --max-model-len {CONTEXT_LENGTH}"
    own += f" --enable-prompt-tokens-details {SETUPS[setup]['vllm']}"
    own += " --worker-extension-cls benchmarks.versus.vllm_weights.Extension"
    if setup == "fp8":
        own += f" --attention-backend {'FLASHMLA' if 'kv_lora_rank' in SHAPES[shape] else 'FLASH_ATTN'}"
    # Greedy requests do not use FlashInfer's sampler, so it need not be installed or compiled.
    environment = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    environment["VLLM_HOST_IP"] = "127.0.0.1"
    folders = os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # vLLM's compile cache is keyed by the model's path, so the path is the same in every run.
    model = Path(tempfile.gettempdir(), f"kvbaton-versus-{os.getuid()}", shape)
    write_model(model, shape)
    if SHAPES[shape]["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text"):
        _nest_qwen3_5(model / "config.json")
        # Each sequence needs a recurrent state, and the default of 1,024 might not fit. Ours is 256 too.
        own += " --language-model-only --gdn-prefill-backend triton --max-num-seqs 256"
    arguments = [*command, "serve", str(model), *own.split(), *flags]
    with _running(arguments, port, environment, log or model.with_name(f"{shape}.log")) as server:
        yield server


def _nest_qwen3_5(path: Path) -> None:
    """vLLM knows Qwen3.5 only in its published form, as the language model inside a vision model."""
    text = json.loads(path.read_text())
    (architecture,) = text.pop("architectures")
    text["mamba_ssm_dtype"] = "float32"
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    config = {
        "architectures": [architecture.replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "vision_config": {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []},
    }
    kept = {name: text[name] for name in ("dtype", "tie_word_embeddings", "transformers_version")}
    path.write_text(json.dumps(config | kept, indent=2))


@contextmanager
def _running(command: list[str], port: int, environment: Mapping[str, str], log: Path) -> Iterator[Server]:
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={**os.environ, **environment},
            start_new_session=True,
        )

    def healthy() -> bool:
        with suppress(OSError), _LOOPBACK.open(f"{url}/health", timeout=5):
            return True
        if process.poll() is not None or time.monotonic() - began > START_SECONDS:
            raise RuntimeError(f"it did not start. Its log ends:\n{log.read_text(errors='replace')[-3000:]}")
        return False

    try:
        wait_until(healthy, 2 * START_SECONDS)
        yield Server(url, time.monotonic() - began, process)
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Return once the server's process group and its descendants have exited, and so have freed the GPU."""
    family: set[psutil.Process] = set()
    if process.poll() is None:
        family.update(psutil.Process(process.pid).children(recursive=True))
    for each in psutil.process_iter():
        with suppress(OSError):
            if os.getpgid(each.pid) == process.pid:
                family.add(each)
    process.send_signal(signal.SIGINT)
    with suppress(TimeoutError):
        wait_until(lambda: process.poll() is not None, STOP_SECONDS)
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    wait_until(lambda: not any(map(_alive, family)))


def _alive(process: psutil.Process) -> bool:
    """A zombie keeps its memory until its last thread has exited."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False
