"""Times a vision tower with random weights on a GPU: beside that of `transformers`, and in a worker with a stream.

python -m benchmarks.towers FOLDER, where FOLDER has a Qwen model's config.json and preprocessor_config.json.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.checkpoint.vision import GridVision
from kvbaton.config.settings import ModelSettings, WorkerSettings
from kvbaton.worker.engine.engine import result_of
from kvbaton.worker.engine.factory import make_scheduler
from kvbaton.worker.kv_transfer.peer_connector import PeerConnector
from kvbaton.worker.model_loader.config import parse_config
from kvbaton.worker.model_loader.parameters import Parameters
from kvbaton.worker.model_loader.safetensors_reader import RandomWeights
from kvbaton.worker.model_loader.sharded_loader import Loader
from kvbaton.worker.multimodal.registry import load_tower
from kvbaton.worker.multimodal.tower import Tower
from kvbaton.worker.protocol.scheduler_output import Extras, MultimodalInput
from kvbaton.worker.protocol.sequence import Request, Sequence
from kvbaton.worker.startup.load import Loaded, load

DEVICE = torch.device("cuda", 0)
IMAGES = {"512 by 512": (512, 512), "1080p": (1080, 1920), "4K": (2160, 3840)}


def sizes(vision: GridVision) -> dict[str, tuple[int, int]]:
    side = vision.token_side
    rounded = {
        name: (round(high / side) * side, round(wide / side) * side) for name, (high, wide) in IMAGES.items()
    }
    return rounded | {"largest": vision.sample_size(vision.most_tokens)}


def encode(tower: Tower, pixels: Tensor) -> None:
    for _ in tower.encode([pixels]):
        pass


def measure(work: Callable[[], Any]) -> str:
    """The first run at this size, the quicker of two more, and the memory beside the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    for _ in range(3):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    peak = (torch.cuda.max_memory_allocated() - before) / 2**30
    return f"{min(times[1:]):.1f} ms (first {times[0]:.1f}), {peak:.2f} GiB"


@torch.inference_mode()
def compare(folder: Path) -> None:
    checkpoint = open_checkpoint(ModelSettings(model=str(folder)), weights=False)
    vision, whole = checkpoint.vision, parse_config(checkpoint.config)
    ours = load_tower(checkpoint, Loader(RandomWeights(DEVICE), Parameters(DEVICE, torch.bfloat16)))
    assert ours and isinstance(vision, GridVision)
    with torch.device("meta"):
        kind, config = type(AutoModel.from_config(whole).visual), whole.vision_config
    with DEVICE:
        theirs = kind._from_config(config, dtype=torch.bfloat16).eval()
    side, patch = vision.token_side, config.patch_size
    for name, (height, width) in sizes(vision).items():
        pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, device=DEVICE)
        grid = torch.tensor([[1, height // patch, width // patch]], device=DEVICE)
        patches = torch.randn(
            height * width // patch**2, 3 * config.temporal_patch_size * patch**2, device=DEVICE
        )
        found = measure(partial(encode, ours, pixels)), measure(partial(theirs, patches.bfloat16(), grid))
        print(f"{name}, {height * width // side**2} tokens: kvbaton {found[0]}; transformers {found[1]}")


def serve(settings: WorkerSettings, loaded: Loaded) -> None:
    """Each image is shown alone, and then beside a stream. Two steps are in flight, as in the engine."""
    scheduler, flying = make_scheduler(settings, loaded.model_info, PeerConnector()), list[Any]()
    vision, dice = open_checkpoint(settings, weights=False).vision, random.Random(0)
    assert isinstance(vision, GridVision)

    def step() -> float:
        while len(flying) < 2 and (scheduled := scheduler.schedule()):
            flying.append(loaded.runner.launch(scheduled))
        scheduler.update_from_output(result_of(flying.pop(0)))
        return time.perf_counter()

    def show(size: tuple[int, int]) -> list[float]:
        """The time of each step until the image's first token."""
        length, pixels = (
            size[0] * size[1] // vision.token_side**2,
            bytearray(dice.randbytes(3 * size[0] * size[1])),
        )
        extras = Extras(mm_inputs=(MultimodalInput(8, length, "pixels", pixels, dice.randbytes(8), size),))
        tokens = dice.choices(range(256), k=length + 32)
        scheduler.add(prompt := Sequence(Request("", len(tokens), len(tokens) + 1, extras=extras), tokens))
        times = [time.perf_counter()]
        while not prompt.num_output_tokens:
            times.append(step())
        scheduler.remove(prompt)
        return [1000 * (later - earlier) for earlier, later in pairwise(times)]

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    alone = {name: min(sum(show(size)) for _ in range(2)) for name, size in sizes(vision).items()}
    scheduler.add(Sequence(Request("", 8, 4096), [0] * 8))
    for name, size in sizes(vision).items():
        for _ in range(4):
            step()
        gaps = show(size)
        print(
            f"{name}: first token in {alone[name]:.0f} ms alone, and {sum(gaps):.0f} ms beside a stream, "
            f"whose gaps have a median of {median(gaps):.1f} ms and a maximum of {max(gaps):.1f}"
        )
    print(
        f"at most {(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB beside weights, pool and graphs"
    )


def start(folder: Path) -> tuple[WorkerSettings, Loaded]:
    settings = WorkerSettings(
        model=str(folder),
        kvstore="unused:1",
        transport="grpc",
        random_weights=True,
        kv_tokens=65536,
        max_running=8,
    )
    return settings, load(settings, open_checkpoint(settings, weights=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    compare(folder := parser.parse_args().folder)
    serve(*start(folder))
