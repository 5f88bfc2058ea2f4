import pytest
from transformers import AutoModelForCausalLM

from kvbaton.errors import StartupError
from tests.tiny_models import TINY, random_model
from tests.worker.runner.driving import DEVICES, check_logits, open_runner

SIZES = {name: value for name, value in TINY.items() if name != "head_dim"} | {"pad_token_id": 0}


def save(folder, family, **config):
    model = random_model(AutoModelForCausalLM, family, **SIZES | config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_a_class_with_learned_positions_matches(tmp_path, device):
    model = save(tmp_path, "gpt2")
    runner = open_runner(tmp_path, device=device, dtype="float32", chunk_tokens=256, max_running=5)
    runner.controls.set_released({"weights"})
    runner.controls.apply(runner.controls.stage_folder(None))
    runner.controls.set_released(set())
    check_logits(runner, model, length=50, tolerance=1e-3)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "granite",
            {
                "logits_scaling": 4,
                "embedding_multiplier": 3,
                "attention_multiplier": 0.3,
                "sliding_window": 9,
            },
        ),
        ("starcoder2", {"sliding_window": 20}),
        (
            "gemma2",
            {
                "attn_logit_softcapping": None,
                "final_logit_softcapping": 2.0,
                "sliding_window": 20,
                "head_dim": 16,
            },
        ),
        ("stablelm", {}),
        ("gpt_neox", {}),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_other_classes_match(tmp_path, caplog, family, config):
    model = save(tmp_path, family, **config)
    check_logits(open_runner(tmp_path), model)
    assert "the slower path" in caplog.text


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("bloom", {}, "BloomForCausalLM .* attention interface"),
        ("gemma2", {"head_dim": 16}, "caps its attention scores"),
        ("doge", {}, "a mask of its own"),
        ("camembert", {"is_decoder": True}, "other logits"),
        ("electra", {}, "not causal"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "1 of its 2 layers"),
    ],
)
def test_a_class_that_would_come_out_wrong_is_refused(tmp_path, family, config, reason):
    save(tmp_path, family, **config)
    with pytest.raises(StartupError, match=f"{reason}.*supported: LlamaForCausalLM"):
        open_runner(tmp_path)
