"""A tiny random Qwen3-ASR, saved in either of its published layouts, and `transformers` as its oracle."""

import io
import json
import wave
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForMultimodalLM, AutoTokenizer, Qwen3ASRFeatureExtractor, Qwen3ASRProcessor

from tests.tiny_models import TINY, random_model, save_tiny_tokenizer
from tests.tiny_qwen_vl import rewrite_weights

RATE = 16000
_NAMED = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{{ '<|audio_start|><|audio_pad|><|audio_end|>' if part.type == 'audio' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Chunks, windows and bins are the published ones.
_TOWER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
_TOWER |= {"downsample_hidden_size": 4, "output_dim": 64, "initializer_range": 0.2}
_FIRST_NAMES = {
    "model.language_model.": "thinker.model.",
    "model.audio_tower.": "thinker.audio_tower.",
    "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
    "lm_head.": "thinker.lm_head.",
}


def sound(seconds, seed=0):
    """A tone that rises, in noise that swells, as 16 bits hold it."""
    time = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(seed).normal(0, 0.05, len(time)) * np.sin(3 * time) ** 8
    return (np.round((0.3 * np.sin(900 * time * (1 + seed + time)) + noise) * 2**15) / 2**15).astype(
        np.float32
    )


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        out.writeframes((samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def save_tiny_qwen_asr(folder, *, first_layout=False):
    """The first layout has the model inside a `thinker`, and its template in a JSON file. Returns an `Oracle`."""
    folder = Path(folder)
    tokens = [*_NAMED.values(), "<|im_end|>", "<asr_text>"]
    tokenizer = save_tiny_tokenizer(folder, tokens, eos_token="<|im_end|>", **_NAMED)
    end, text = tokenizer.token_to_id("<|im_end|>"), TINY | {"max_position_embeddings": 2048}
    config = {
        "audio_token_id": tokenizer.token_to_id("<|audio_pad|>"),
        "eos_token_id": end,
        "pad_token_id": 0,
    }
    config |= {
        "text_config": text | {"eos_token_id": end},
        "audio_config": _TOWER,
        "tie_word_embeddings": False,
    }
    model = random_model(AutoModelForMultimodalLM, "qwen3_asr", initializer_range=0.1, **config)
    model.model.audio_tower.ln_post.weight.data.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    processor = Qwen3ASRProcessor(
        Qwen3ASRFeatureExtractor(), AutoTokenizer.from_pretrained(folder), _TEMPLATE
    )
    if not first_layout:
        processor.save_pretrained(folder)
        return Oracle(model, processor)
    weights = model.state_dict().items()
    renamed = {
        new + name.removeprefix(old): each
        for name, each in weights
        for old, new in _FIRST_NAMES.items()
        if name.startswith(old)
    }
    rewrite_weights(folder, lambda _: renamed)
    rope = {
        "rope_type": "default",
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
        "interleaved": True,
    }
    config["text_config"] |= {"model_type": "qwen3", "rope_theta": 10000.0, "rope_scaling": rope}
    config["audio_config"] = _TOWER | {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500}
    whole = {"model_type": "qwen3_asr", "architectures": [type(model).__name__], "thinker_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return Oracle(model, processor)


class Oracle:
    def __init__(self, model, processor):
        self.model, self.processor = model, processor

    def inputs(self, clip, **options):
        return self.processor.apply_transcription_request(clip, **options)

    @torch.no_grad()
    def logits(self, clip, output=()):
        """At every position of the prompt and the output."""
        inputs = self.inputs(clip)
        tokens = torch.tensor([[*inputs["input_ids"][0], *output]])
        return self.model(tokens, inputs["input_features"], inputs["input_features_mask"]).logits[0]

    def transcribe(self, clip, most_tokens, **options):
        inputs = self.inputs(clip, **options)
        arguments = {name: inputs[name] for name in ("input_ids", "input_features", "input_features_mask")}
        output = self.model.generate(**arguments, max_new_tokens=most_tokens, do_sample=False)[0]
        end = self.model.config.eos_token_id
        return self.processor.tokenizer.decode(
            [each for each in output[len(inputs["input_ids"][0]) :] if each != end]
        )
