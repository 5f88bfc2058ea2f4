"""Tiny random models of each family, saved as real checkpoints."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TINY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TIED_SAVES = ["embedding", "head", "both", "differing"]
_SPECIAL_TOKENS = ["<pad>", "<|im_start|>", "<end_of_utterance>"]
_IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
_IMAGE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_VISION_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def random_model(auto_class, family, seed=0, **config):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(AutoConfig.for_model(family, **copy.deepcopy(config)))
        # They start as ones and zeros, which would hide a norm or a bias that is left out.
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
            elif "norm" in name.lower() or name.endswith(("router.scale", "per_expert_scale", "sinks")):
                parameter.uniform_(0.5, 1.5)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return model.eval()


def save_tiny_model(folder, family, *, seed=0, max_shard_size="50GB", fused=False, **config):
    """Save a seeded model of this model type, without a tokenizer, and return it in float32.

    With `fused`, weights have the names and shapes of `transformers`' modules, not the published ones.
    """
    model = random_model(AutoModelForCausalLM, family, seed, **TINY | config)
    model.save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=not fused)
    return model


def save_tied_model(folder, stored, seed=0):
    """A Llama whose config ties its head, saved in one of the ways of `TIED_SAVES`."""
    save_tiny_model(folder, "llama", seed=seed, tie_word_embeddings=True)
    tensors = load_file(path := Path(folder) / "model.safetensors")
    tensors = {name: each.clone() for name, each in tensors.items()}  # they map the file
    embedding = tensors["model.embed_tokens.weight"]
    if stored != "embedding":
        tensors["lm_head.weight"] = embedding.roll(int(stored == "differing"), 0)
    if stored == "head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, path)


def save_tiny_adapter(folder, base, seed, **lora_config):
    """Save a seeded LoRA adapter, by default of rank 4 on every projection. Returns the `peft` model.

    `base` is a model's folder, or a model, which stays as it is.
    """
    from peft import LoraConfig, get_peft_model

    if isinstance(base, torch.nn.Module):
        base = copy.deepcopy(base)
    else:
        has_vision = AutoConfig.from_pretrained(base).model_type == "idefics3"
        auto_class = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
        base = auto_class.from_pretrained(base, dtype=torch.float32)
    options = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | lora_config
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = get_peft_model(base, LoraConfig(**options))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # it starts as zeros, which is no adapter at all
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def save_tiny_tokenizer(folder, extra_tokens=(), **options):
    """Three special tokens, the 256 bytes, then `extra_tokens`. Returns the `tokenizers` tokenizer."""
    spellings = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*_SPECIAL_TOKENS, *extra_tokens])
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    named = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL_TOKENS, strict=True))
    options = {"tokenizer_class": "PreTrainedTokenizerFast"} | named | options
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(options))
    return tokenizer


def save_tiny_vision_model(folder, *, seed=0):
    """Save a whole Idefics3 checkpoint, and return the model. A tile has 32 pixels a side and 4 tokens."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = save_tiny_tokenizer(folder, _IMAGE_TOKENS, chat_template=_VISION_TEMPLATE)
    tower = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = random_model(
        AutoModelForImageTextToText,
        "idefics3",
        seed,
        text_config=TINY | {"model_type": "llama", "max_position_embeddings": 2048, "pad_token_id": 0},
        vision_config=tower | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1},
        scale_factor=2,
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=0,
        initializer_range=0.1,
    )
    model.save_pretrained(folder)
    processor = {"processor_class": "Idefics3Processor"}
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
        "resample": 1,
        "rescale_factor": 1 / 255,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.5, 0.4],
    }
    images |= dict.fromkeys(("do_resize", "do_image_splitting", "do_rescale", "do_normalize"), True)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | images))
    (folder / "processor_config.json").write_text(json.dumps(processor | {"image_seq_len": 4}))
    (folder / "chat_template.jinja").write_text(_VISION_TEMPLATE)
    return model
