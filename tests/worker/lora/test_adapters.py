import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvbaton.errors import RequestError
from kvbaton.worker.forward.cuda_graphs import graph_shapes
from kvbaton.worker.protocol.scheduler_output import Extras
from tests.tiny_models import save_tiny_adapter, save_tiny_model
from tests.worker.runner.driving import DEVICES, logits_on_a_schedule, open_runner, random_tokens

ADAPTERS = {
    "all": {},
    "some": {
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": [1],
        "r": 20,
        "use_rslora": True,
    },
    "patterns": {"rank_pattern": {"k_proj": 17, "0.mlp.down_proj": 1}, "alpha_pattern": {"o_proj": 3}},
}
SEQUENCES = [random_tokens(400, seed) for seed in range(5)]
LORA_SLOTS = [1, 0, 3, 2, 1]
SCHEDULE = [
    dict.fromkeys(range(5), 260),
    {1: 9},
    {0: 1, 1: 1, 3: 40, 2: 5},
    dict.fromkeys(range(5), 1),
    {2: 1},
]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def expected(root):
    """By LoRA slot: the logits of every sequence."""
    models = [save_tiny_model(root / "model", "qwen2")]
    for seed, (name, config) in enumerate(ADAPTERS.items()):
        models.append(save_tiny_adapter(root / name, root / "model", seed, **config))
    with torch.no_grad():
        return [model(torch.tensor(SEQUENCES)).logits for model in models]


@pytest.fixture(scope="module", params=DEVICES)
def runner(request, root, expected):
    options = {"max_adapters": 3, "max_adapter_rank": 20, "chunk_tokens": 1300, "dtype": "float32"}
    runner = open_runner(root / "model", device=request.param, **options)
    for lora_slot, name in enumerate(ADAPTERS, 1):
        runner.controls.load_adapter(lora_slot, root / name)
    return runner


def check(runner, expected):
    extras = [Extras(lora_slot) for lora_slot in LORA_SLOTS]
    for slot, position, logits in logits_on_a_schedule(runner, SEQUENCES, SCHEDULE, extras):
        torch.testing.assert_close(logits, expected[LORA_SLOTS[slot]][slot, position], atol=2e-4, rtol=1e-4)


def test_adapters_that_share_a_batch_match_peft(runner, expected):
    check(runner, expected)


def test_adapters_match_in_steps_that_are_padded_as_for_graphs(root, expected):
    runner = open_runner(root / "model", max_adapters=3, max_adapter_rank=20, chunk_tokens=1300)
    for lora_slot, name in enumerate(ADAPTERS, 1):
        runner.controls.load_adapter(lora_slot, root / name)
    runner.steps.graphs.shapes = graph_shapes(8, 1300)
    check(runner, expected)


def test_a_slot_is_refilled_while_the_weights_are_released(runner, root, expected):
    runner.controls.set_released({"weights"})
    runner.controls.load_adapter(1, root / "some")
    runner.controls.set_released(set())
    check(runner, [expected[lora_slot] for lora_slot in (0, 2, 2, 3)])
    runner.controls.load_adapter(1, root / "all")


@pytest.mark.parametrize(
    ("options", "tensors", "named"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "bias"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": 21}, {}, "--max-adapter-rank 20"),
        ({"target_modules": ["c_attn"]}, {}, "targets none"),
        ({"target_modules": "("}, {}, "target modules is not valid"),
        ({"exclude_modules": 3}, {}, "target modules is not valid"),
        (
            {"init_lora_weights": False},
            {f"{Q_PROJ}.lora_{side}.weight": None for side in "AB"},
            "lacks .*q_proj, which its config targets",
        ),
        ({"r": "4"}, {}, "r of '4'"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern"),
        ({}, {"base_model.model.lm_head.lora_A.weight": torch.ones(4, 64)}, "lm_head"),
        ({}, {f"{Q_PROJ.replace('0', '2')}.lora_A.weight": torch.ones(4, 64)}, "2 layers"),
        ({}, {f"{Q_PROJ}.lora_B.weight": torch.ones(32, 4)}, r"q_proj.lora_B has shape \[32, 4\]"),
        ({}, {f"{Q_PROJ}.lora_B.weight": None}, "lacks .*q_proj.lora_B"),
        ({}, {f"{Q_PROJ}.lora_A.weight": torch.full([4, 64], torch.inf)}, "not finite"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_by_name(
    root, expected, tmp_path, options, tensors, named
):
    config = json.loads((root / "all/adapter_config.json").read_text()) | options
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")
    merged = load_file(root / "all/adapter_model.safetensors") | tensors
    save_file(
        {name: each for name, each in merged.items() if each is not None},
        tmp_path / "adapter_model.safetensors",
    )
    with pytest.raises(RequestError, match=named):
        open_runner(root / "model", max_adapters=1, max_adapter_rank=20).controls.load_adapter(1, tmp_path)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("all", {"target_modules": ["q_proj", "mlp.down_proj", "proj"]}),
        ("all", {"target_modules": r".*\.1\.self_attn\.[kv]_proj|up_proj"}),
        ("all", {"target_modules": None}),
        ("all", {"target_modules": "all-linear", "exclude_modules": ["o_proj", "0.mlp.up_proj"]}),
        ("all", {"exclude_modules": ".*mlp.*"}),
        ("all", {"layers_to_transform": 0}),
        ("all", {"layers_to_transform": []}),
        ("all", {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]}),
        ("all", {"layers_to_transform": [1], "target_modules": ["model.layers.0.mlp.up_proj", "v_proj"]}),
        ("some", {"target_modules": "all-linear", "layers_to_transform": None}),
    ],
)
@pytest.mark.filterwarnings("ignore:Found missing adapter keys", "ignore:Found unexpected adapter keys")
def test_a_config_that_names_other_modules_than_the_file_holds_gives_what_peft_gives(
    root, expected, tmp_path, source, options
):
    path = shutil.copytree(root / source, tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    runner, tokens = open_runner(root / "model", max_adapters=1, max_adapter_rank=20), SEQUENCES[0][:12]
    runner.controls.load_adapter(1, path.parent)
    ((_, _, logits),) = logits_on_a_schedule(runner, [tokens], [{0: 12}], [Extras(1)])
    oracle = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(root / "model"), path.parent)
    with torch.no_grad():
        torch.testing.assert_close(logits, oracle(torch.tensor([tokens])).logits[0, -1], atol=2e-4, rtol=1e-4)


def test_a_refusal_leaves_the_slot_as_it_was(runner, root, expected, tmp_path):
    shutil.copy(root / "all/adapter_config.json", tmp_path)
    with pytest.raises(RequestError, match=r"adapter_model\.safetensors"):
        runner.controls.load_adapter(1, tmp_path)
    check(runner, expected)
