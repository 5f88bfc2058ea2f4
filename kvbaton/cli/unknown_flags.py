"""What to tell someone who passes a flag that a command does not have."""

import difflib
from collections.abc import Collection

# vLLM's and SGLang's flags, and ours for the same purpose. They are no aliases, because most differ in meaning.
# Of several of ours, a command names those that it has. docs/coming-from-vllm.md has the details.
_OURS = {
    "--model --model-path": "MODEL",
    "--port": "--http-port",
    "--max-model-len": "--context-length",
    "--max-num-seqs --max-running-requests": "--max-running",
    "--max-num-batched-tokens --chunked-prefill-size": "--chunk-tokens",
    "--gpu-memory-utilization --mem-fraction-static": "--memory-fraction",
    "--num-gpu-blocks-override --max-total-tokens": "--kv-tokens",
    "--block-size": "--page-size",
    "--swap-space": "--swap-gib",
    "--kv-offloading-size --enable-hierarchical-cache --hicache-size": "--host-cache-gib",
    "--hicache-storage-backend": "--disk-cache --shared-cache",
    "--max-num-queued-reqs --max-queued-requests": "--max-queue",
    "--enable-prefix-caching": "--prefix-cache",
    "--no-enable-prefix-caching --disable-radix-cache": "--no-prefix-cache",
    "--enforce-eager --disable-cuda-graph": "--no-cuda-graphs",
    "--enable-deterministic-inference": "--deterministic",
    "--async-scheduling": "--overlap",
    "--no-async-scheduling --disable-overlap-schedule": "--no-overlap",
    "--tensor-parallel-size --tp-size --tp -tp": "--prefill-tp --decode-tp --unified-tp --tp",
    "--pipeline-parallel-size --pp-size --pp -pp": "--prefill-pp --pp",
    "--data-parallel-size --dp-size --dp -dp": "--prefill-dp --decode-dp --unified-dp --dp",
    "--enable-expert-parallel --enable-dp-attention --ep-size": "--prefill-dp --decode-dp --unified-dp --dp",
    "--kv-transfer-config --disaggregation-mode": "--prefill --decode --role",
    "--disaggregation-transfer-backend": "--transport",
    "--disaggregation-ib-device": "--rdma-device",
    "--quantization -q": "--weight-dtype",
    "--kv-cache-dtype": "--kv-dtype",
    "--load-format": "--random-weights",
    "--hf-overrides --json-model-override-args": "--config-override",
    "--attention-backend": "--attention",
    "--enable-lora --max-loras --max-loras-per-batch": "--max-adapters",
    "--max-lora-rank": "--max-adapter-rank",
    "--lora-modules --lora-paths": "--load-roots",
    "--speculative-config --speculative-algorithm --speculative-draft-model-path": "--speculate",
    "--speculative-num-steps": "--speculate-tokens",
    "--runner --task --is-embedding": "--pooling",
    "--skip-tokenizer-init": "--skip-tokenizer",
    "--limit-mm-per-prompt": "--max-images",
    "--mm-processor-cache-gb": "--image-cache-mib",
    "--allowed-media-domains": "--image-hosts",
    "--allowed-origins": "--cors-origins",
    "--ssl-certfile": "--tls-cert",
    "--ssl-keyfile": "--tls-key",
    "--admin-api-key": "--admin-key",
    "--otlp-traces-endpoint": "--otlp-endpoint",
    "--watchdog-timeout": "--step-timeout",
    "--crash-dump-folder": "--record-dir",
    "--max-prefill-tokens": "--chunk-tokens",
    "--rope-scaling": "--config-override",
    "--base-url": "--url",
    "--num-prompts": "--requests",
    "--max-concurrency": "--concurrency",
    "--request-rate": "--rate",
    "--random-input-len": "--input-tokens",
    "--random-output-len": "--output-tokens",
}
# Where ours replaces theirs only in part.
_CAVEATS = {
    "--load-format": "in place of `dummy`, and otherwise leave it out",
    "--runner --task --is-embedding": "only to get embeddings from a generating model, and otherwise leave it out",
    "--lora-modules --lora-paths": "and --max-adapters, then run `kvbaton load-adapter`",
    "--quantization -q": "only for fp8 or int4 while loading; a quantized checkpoint needs no flag",
}
# Their flags for which we have none.
_ADVICE = {
    "--enable-auto-tool-choice": "tool calls are always on",
    "--enable-chunked-prefill": "chunked prefill is always on",
    "--enable-sleep-mode": "`kvbaton release-memory` works without it",
    "--enable-metrics": "metrics are always on",
    "--seed --random-seed": "set `seed` in each request",
    "--tokenizer --tokenizer-path --tokenizer-mode": "the model's own tokenizer is used",
    "--max-logprobs": "a request may ask for up to 128",
    "--speculative-eagle-topk --speculative-num-draft-tokens": "drafts form one chain of --speculate-tokens",
    "--config": "settings come from flags and KVBATON_* variables",
    "--nnodes": "`serve` runs on one machine; start `kvbaton worker --nnodes` on each node",
}


def explain(flag: str, known: Collection[str]) -> str:
    """One line about `flag`, for a command that takes `known`."""
    spelt = flag.replace("_", "-")  # vLLM takes either
    if spelt not in known:
        if ours := [each for each in _look_up(_OURS, spelt).split() if each in known]:
            return f"{flag} is a flag of vLLM or SGLang; use {' or '.join(ours)} {_look_up(_CAVEATS, spelt)}".rstrip()
        if advice := _look_up(_ADVICE, spelt):
            return f"{flag} is a flag of vLLM or SGLang; leave it out: {advice}"
    return f"{flag} is not a flag of this command; {_nearest(spelt, known)}"


def _look_up(table: dict[str, str], flag: str) -> str:
    return next((value for flags, value in table.items() if flag in flags.split()), "")


def _nearest(flag: str, known: Collection[str]) -> str:
    names = {each.lstrip("-"): each for each in known if each.startswith("--")}
    name = flag.lstrip("-").lower()
    near = [names[each] for each in difflib.get_close_matches(name, names, n=1, cutoff=0.75)]
    near = near or sorted((each for short, each in names.items() if name and short.startswith(name)), key=len)
    if near:
        return f"did you mean {near[0]}?"
    # This one may be for something else entirely, so it is not offered as a correction.
    far = difflib.get_close_matches(name, names, n=1, cutoff=0)
    return f"the nearest by spelling is {names[far[0]]}; see --help"
