"""Tiny random Qwen models that take images, saved as whole checkpoints, and `transformers` as their oracle."""

import copy
import io
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from kvbaton.worker.protocol.scheduler_output import Extras, MultimodalInput
from tests import tiny_hybrids
from tests.tiny_models import TINY, random_model, save_tiny_tokenizer

PAD = "<|image_pad|>"
_TOKENS = [PAD, "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_TEXT = TINY | {"num_hidden_layers": 4, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
# A token is 8 pixels a side, and a window 3 tokens.
_TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 52, "num_heads": 2, "patch_size": 4}
_TOWER3 = _TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
FAMILIES = {
    "qwen2_5_vl": (_TEXT, _TOWER | {"window_size": 24, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_TEXT, _TOWER3),
    "qwen3_vl_moe": (_TEXT | _EXPERTS, _TOWER3),
    **{name: (tiny_hybrids.FAMILIES[name], _TOWER3) for name in ("qwen3_5", "qwen3_5_moe")},
}
_IMAGES = {
    "size": {"shortest_edge": 256, "longest_edge": 8192},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}


def save_tiny_qwen_vl(folder, family, *, seed=0, **text_changes):
    """Save a seeded model of one of `FAMILIES`, and return its `Oracle`."""
    text, tower = FAMILIES[family]
    text = text | {"max_position_embeddings": 2048} | text_changes
    config = {"model_type": family, "text_config": text, "vision_config": tower}
    return save_from_config(folder, config, _IMAGES, seed=seed)


def save_from_config(folder, config, images, template=_TEMPLATE, seed=0):
    """With `config` as it is spelled, and experts as they are published. `images` are the processor's settings."""
    folder, config = Path(folder), copy.deepcopy(config)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = save_tiny_tokenizer(folder, _TOKENS, eos_token="<|im_end|>")
    text, tower = config.get("text_config", config), config["vision_config"]
    for name, token in zip(("image", "video", "vision_start", "vision_end"), _TOKENS, strict=False):
        config[f"{name}_token_id"] = tokenizer.token_to_id(token)
    tower["out_hidden_size"] = text["hidden_size"]
    text["initializer_range"] = tower["initializer_range"] = 0.1
    fields = {name: value for name, value in config.items() if name != "model_type"}
    model = random_model(AutoModelForImageTextToText, config["model_type"], seed, **fields)
    generator = torch.Generator().manual_seed(seed)
    ranges = {"ln_q.weight": (0.5, 1.5), "A_log": (-6, -1), "conv1d.weight": (-1, 1)}
    for name, parameter in model.named_parameters():
        for suffix in filter(name.endswith, ranges):
            parameter.data.uniform_(*ranges[suffix], generator=generator)
    model.save_pretrained(folder)
    if config["model_type"] == "qwen3_vl_moe":
        experts = {name: each.mT for name, each in model.state_dict().items() if ".experts." in name}
        rewrite_weights(folder, lambda tensors: tensors | experts)
    if "architectures" in config:
        (folder / "config.json").write_text(json.dumps(config))
    sizes = {"patch_size": tower["patch_size"], "merge_size": 2, "temporal_patch_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | images))
    (folder / "chat_template.jinja").write_text(template)
    return Oracle(folder, model)


def rewrite_weights(folder, change):
    path = Path(folder) / "model.safetensors"
    tensors = change({name: each.clone() for name, each in load_file(path).items()})
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})


class Oracle:
    """Chats are as the gRPC client takes them. `options` go to the image processor."""

    def __init__(self, folder, model):
        self.folder, self.model, self.tokenizer = folder, model, AutoTokenizer.from_pretrained(folder)
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        self.processor = Qwen2VLImageProcessorPil.from_dict({"size": {}} | settings)

    def inputs(self, chat, tools=None, variables=None, **options):
        """The prompt's tokens, and the model's other arguments."""
        parts = [part for each in chat if isinstance(each["content"], list) for part in each["content"]]
        images = [Image.open(io.BytesIO(part["image"])) for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(
            chat, tools, tokenize=False, add_generation_prompt=True, **variables or {}
        )
        pixels = dict(self.processor(images, return_tensors="pt", **options)) if images else {}
        first, *others = text.split(PAD)
        for grid, after in zip(pixels.get("image_grid_thw", ()), others, strict=True):
            first += PAD * (int(grid.prod()) // 4) + after
        return self.tokenizer.encode(first, add_special_tokens=False), pixels

    @torch.no_grad()
    def logits(self, chat, output=(), **options):
        """At every position. An image token in the output is text."""
        prompt, pixels = self.inputs(chat, **options)
        pad, tokens = self.model.config.image_token_id, torch.tensor([[*prompt, *output]])
        in_image = (tokens == pad) & (torch.arange(tokens.shape[1]) < len(prompt))
        if (tokens == pad).sum() > in_image.sum():
            raise ValueError("transformers cannot take this output, so bar the image token from it")
        return self.model(tokens, mm_token_type_ids=in_image.int(), **pixels).logits[0]

    def check(self, chat, answer, scored, **options):
        """`answer` has the logprobs of the tokens `scored`."""
        assert answer.prompt_tokens == len(self.inputs(chat, **options)[0])
        logits = self.logits(chat, answer.token_ids[:-1], **options)[answer.prompt_tokens - 1 :]
        got = [[each.logprob for each in position.chosen] for position in answer.logprobs]
        np.testing.assert_allclose(got, logits.log_softmax(-1)[:, scored], atol=2e-3)

    def for_runner(self, chat):
        """The tokens and `Extras` that a runner would get."""
        tokens, pixels = self.inputs(chat)
        pad, side, inputs, at = self.model.config.image_token_id, self.processor.patch_size, [], 0
        files = [part["image"] for each in chat for part in each["content"] if part["type"] == "image"]
        for file, (_, rows, columns) in zip(files, pixels["image_grid_thw"].tolist(), strict=True):
            resized = Image.open(io.BytesIO(file)).resize(
                (columns * side, rows * side), Image.Resampling.BICUBIC
            )
            at, length = tokens.index(pad, at), rows * columns // 4
            inputs.append(MultimodalInput(at, length, "pixels", resized.tobytes(), file, resized.size[::-1]))
            at += length
        return tokens, Extras(mm_inputs=tuple(inputs))
