"""Whatever class a checkpoint names, text must get the tokens that its tokenizer.json gives."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.tokenizer_loader import load_tokenizer, load_vocabulary

TEXTS = ["Hello world, it's 12345 o'clock.\n\n  Zürich", "नमस्ते दुनिया", "a  b"]


def save(folder, config, named, *, byte_level=True):
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Sequence([split, spell]),
            decoders.ByteLevel(),
        )
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.train_from_iterator(
        TEXTS, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
    options["added_tokens_decoder"] = {tokenizer.get_vocab_size(): {"content": "<tool>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"tokenizer_class": named}))
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


def load(folder):
    """Also checks that a worker has the same tokens, and among them one that only the tokenizer's config adds."""
    checkpoint = Checkpoint(folder, None, {}, 64)
    loaded = load_tokenizer(checkpoint, trust_remote_code=False)
    saved = load_vocabulary(checkpoint, trust_remote_code=False)
    workers = Tokenizer.from_str(saved.json).get_vocab()
    assert saved.size == len(workers)
    assert "<tool>" in workers and workers.items() <= loaded.get_vocab().items()
    return loaded


@pytest.mark.parametrize(
    ("kind", "named", "byte_level"),
    [
        ("llama", "LlamaTokenizerFast", True),  # DeepSeek-R1-Distill-Llama
        ("qwen3", "LlamaTokenizerFast", True),  # DeepSeek-R1-0528-Qwen3
        ("qwen3_5", "Qwen2Tokenizer", True),  # Qwen3.5
        ("mistral", "LlamaTokenizer", True),
        ("gemma3_text", "GemmaTokenizer", True),
        ("llama", "GPT2Tokenizer", True),
        ("qwen2", "LlamaTokenizer", False),
    ],
)
def test_a_class_that_contradicts_the_file_gives_way(tmp_path, kind, named, byte_level):
    saved = save(tmp_path, {"model_type": kind}, named, byte_level=byte_level)
    loaded = load(tmp_path)
    for text in TEXTS:
        tokens = loaded.backend_tokenizer.encode(text, add_special_tokens=False).ids
        assert tokens == saved.encode(text).ids
        assert loaded.backend_tokenizer.decode(tokens) == text
    assert (loaded.eos_token_id, loaded.chat_template) == (1, "{{ messages[0].content }}")


@pytest.mark.parametrize(
    ("config", "named", "byte_level"),
    [
        ({"model_type": "llama"}, "LlamaTokenizer", False),
        ({"model_type": "qwen3_5"}, None, True),
        ({"model_type": "unheard_of", "tokenizer_class": "LlamaTokenizer"}, None, False),
    ],
)
def test_any_other_class_is_the_one_that_transformers_chooses(tmp_path, config, named, byte_level):
    save(tmp_path, config, named, byte_level=byte_level)
    loaded, expected = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert type(loaded) is type(expected)
    assert loaded.backend_tokenizer.to_str() == expected.backend_tokenizer.to_str()


def test_the_rope_of_a_model_type_that_transformers_lacks_is_no_obstacle(tmp_path):
    rope = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    config = {"model_type": "unheard_of", "rope_theta": 1e4, "rope_scaling": rope}
    saved = save(tmp_path, config, "PreTrainedTokenizerFast")
    assert load(tmp_path).encode(TEXTS[0]) == saved.encode(TEXTS[0]).ids
