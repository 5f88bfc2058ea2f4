"""Runs llama.cpp's server on a Llama checkpoint with F16 matrices, as a baseline. Ours are read as float16 too."""

import json
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from kvbaton.checkpoint.checkpoint import Checkpoint
from testing.served import free_port, wait_until


def convert(checkpoint: Checkpoint, path: Path) -> None:
    import gguf
    from safetensors.torch import load_file

    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(checkpoint.context_length)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    vocabulary = json.loads((checkpoint.folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in checkpoint.weight_files():
        for name, weight in load_file(file).items():
            if count := heads.get(name.split(".")[-2]):  # its rope pairs neighbouring dimensions
                weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
            weight = weight.half() if weight.ndim > 1 else weight.float()  # as its own converter does
            writer.add_tensor(names.get_name(name, (".weight",)), weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(
    program: str, checkpoint: Checkpoint, slots: int, output: int, threads: int
) -> Iterator[Callable[[list[list[int]]], object]]:
    """Yields the call that continues some prompts at once."""
    port = free_port()

    def healthy() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{program} has exited with status {process.returncode}")
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True
        return False

    def complete(prompt: list[int]) -> None:
        body = json.dumps(
            {"prompt": prompt, "n_predict": output, "temperature": 0, "ignore_eos": True}
        ).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as response:
            if (count := json.load(response)["tokens_predicted"]) != output:
                raise RuntimeError(f"{program} gave {count} of {output} tokens")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(slots) as pool:
        convert(checkpoint, path := Path(folder, "model.gguf"))
        flags = f"--host 127.0.0.1 --port {port} --parallel {slots} --ctx-size {512 * slots} --log-disable"
        flags += f" --threads {threads}"
        with subprocess.Popen([program, "--model", path, *flags.split()]) as process:
            try:
                wait_until(healthy)
                yield lambda prompts: list(pool.map(complete, prompts))
            finally:
                process.kill()
