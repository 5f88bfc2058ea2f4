"""One file for each family of decoders. `llama.py` is the shortest example.

A family's file has `MODEL_TYPES`, those of its text configs, and `load(checkpoint, loader) -> Decoder`.
`kvbaton/checkpoint/hf_config.py` lists the architectures, because the tokenizer must know them without torch.
`load` makes `Parts`, and from them a `Layer` of two blocks for each of `parts.layers()`: a `Mixer` and a `Feed`.

Loading
- `load` runs twice: first on the meta device, to check the config and add up the weights. So compute
  nothing from a weight's values there. Nor keep anything derived from them: weights are updated in place.
- Take every weight from `parts.loader`, under its name and in its shape in the checkpoint. A block asks
  `parts.ranks` for its share of heads, width or experts, and loads only that.
- Refuse what the config asks for and the code does not do, with `parts.require` or a `StartupError`.
- A config without a `transformers` class is a plain namespace, with no defaults for missing fields.

Storage (storage.py)
- A block claims room from `parts.storage` while it loads: `kv` for each token, `per_page` beside the full
  lane's KV, `state` for each request. It reaches that room only in a step, by the claim's `place` or `view`.
- Pages come with stale bytes, which may be NaN. Never read beyond a row's end, or before its window.
  A row that starts at position 0 starts from zero state, whatever its pages hold.
- Pages are shared, copied, swapped and handed off whole, between any two steps. Keep nothing elsewhere.

Steps (`Batch` in kernels/operands.py)
- A step may be captured in a CUDA graph: what is launched may depend on the shapes of the batch's tensors,
  never on their values. References run only on a CPU, and may read the values.
- Padding tokens have the spare slot, whose pages are all the spare page, and may hold NaN. Padding rows have
  size 0. The warm-up runs many real rows on the spare slot at once; garbage there must do no harm.
- `batch.shared(function, *arguments)` computes what the layers of a step have in common, once.
- `parts.pair("name")` is kernels/name.py on a GPU and kernels/name_ref.py elsewhere; both offer the same
  functions. A kernel that starts early (kernels/launch.py) may read weights and the batch's own tensors
  before `await_inputs`, but not the pool, and not what `shared` gave.

`check_logits` in tests/worker/runner/driving.py tests a family against an oracle on every path.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError


def family_of(checkpoint: Checkpoint) -> ModuleType:
    kind = checkpoint.text_config["model_type"]
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    for name in sorted(names, key=lambda name: not kind.startswith(name)):  # to import no more than needed
        if kind in (module := import_module(f".{name}", __name__)).MODEL_TYPES:
            return module
    raise StartupError(f"no family has the model type {kind}")
