"""Published tokenizers and image settings around a tiny network, so that a silence is the server's doing."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTEXT, VOCABULARY = 8192, 49152  # of both
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = _TINY | {"num_key_value_heads": 1, "head_dim": 16}
# SmolLM2's own template has no tools.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Answer in <tool_call> tags.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def write_shrunk(name: str, folder: Path) -> None:
    """All but the weights, which `--random-weights` makes."""
    source = Path(snapshot_download(name, allow_patterns=["*.json"], ignore_patterns=["*/*"]))
    for file in source.glob("*.json"):
        shutil.copy(file, folder)
    config = json.loads((folder / "config.json").read_text())
    if name == VISION:
        config["text_config"] |= _DECODER
        config["vision_config"] |= _TINY
    else:
        config |= _DECODER
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(config))
