import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from kvbaton.checkpoint.checkpoint import Pooling, open_checkpoint
from kvbaton.config.settings import ModelSettings
from kvbaton.errors import StartupError
from kvbaton.worker.protocol.scheduler_output import Extras, LogprobsParams, ScheduledLogprobs
from tests.tiny_models import TINY, random_model
from tests.worker.runner.driving import DEVICES, Driver, open_runner, random_tokens

TEXTS = [
    "How many people live in Berlin?",
    "Berlin has 3.5 million inhabitants. " * 9,
    "Tea",
    "Où est le café ?",
]
MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in [("", "Transformer"), ("pool", "Pooling"), ("norm", "Normalize")]
]
BERT = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512}
SCORER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "x"}}


def pooled(runner, sequences, second_texts=None, last=False):
    driver = Driver(runner)
    for slot, tokens in enumerate(sequences):
        driver.new_request(slot, tokens, extras=Extras(second_text=second_texts[slot] if second_texts else 0))
    wanted = LogprobsParams(states="sum", states_only=True)
    scheduled = [
        ScheduledLogprobs(row, len(tokens) - 1, [], True, wanted)
        if last
        else ScheduledLogprobs(row, 0, tokens[1:], True, wanted)
        for row, tokens in enumerate(sequences)
    ]
    launched = runner.launch(replace(driver.step(dict(enumerate(sequences))), logprobs=scheduled))
    assert launched.wait() == [0] * len(sequences)
    return torch.tensor(
        np.stack([np.frombuffer(score.state, np.float32) for (score,) in launched.logprobs()])
    )


def checkpoint_of(folder, files, **settings):
    for name, value in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value, indent=1), "utf-8-sig", newline="\r\n")
    return open_checkpoint(ModelSettings(model=str(folder), **settings), weights=False)


def test_a_real_embedder_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    oracle, checkpoint = (
        SentenceTransformer(name, device="cpu"),
        open_checkpoint(ModelSettings(model=name), weights=False),
    )
    assert (checkpoint.pooling, checkpoint.context_length) == (Pooling("mean"), oracle.max_seq_length)
    got = torch.nn.functional.normalize(pooled(open_runner(name), oracle.tokenizer(TEXTS).input_ids))
    torch.testing.assert_close(got, oracle.encode(TEXTS, convert_to_tensor=True), atol=1e-5, rtol=0)


def test_a_real_cross_encoder_matches_sentence_transformers():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    oracle = CrossEncoder(name, device="cpu")
    assert open_checkpoint(ModelSettings(model=name), weights=False).pooling == Pooling(
        "score", normalise=False
    )
    pairs = oracle.tokenizer(TEXTS[:1] * 3, TEXTS[1:])
    got = pooled(open_runner(name), pairs.input_ids, [types.index(1) for types in pairs.token_type_ids])
    expected = oracle.predict([(TEXTS[0], text) for text in TEXTS[1:]])
    assert got[:, 0].tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "cls"),
        ("bert", "lasttoken"),
        ("roberta", "mean"),
        ("xlm-roberta", "score"),
        ("qwen3", "lasttoken"),
    ],
)
def test_pooled_states_match_transformers(tmp_path, family, mode, device):
    config = TINY | {"max_position_embeddings": 64, "num_labels": 1}
    model = random_model(
        AutoModelForSequenceClassification if mode == "score" else AutoModel, family, **config
    )
    model.save_pretrained(tmp_path)
    files = {} if mode == "score" else {"modules.json": MODULES, "pool/config.json": {"pooling_mode": mode}}
    checkpoint = checkpoint_of(tmp_path, files)
    assert not checkpoint.generates
    sequences = [[5, 1, *random_tokens(size - 2, size)] for size in (9, checkpoint.context_length, 10, 55)]
    with torch.no_grad():
        outputs = [model(torch.tensor([tokens]))[0][0] for tokens in sequences]
    pool = {
        "cls": lambda x: x[0],
        "lasttoken": lambda x: x[-1],
        "mean": lambda x: x.sum(0),
        "score": lambda x: x,
    }
    runner = open_runner(tmp_path, device=device, dtype="float32", chunk_tokens=256)
    got = pooled(runner, sequences, last=mode == "lasttoken")
    torch.testing.assert_close(got, torch.stack([pool[mode](each) for each in outputs]), atol=2e-4, rtol=1e-4)
    driver = Driver(runner)
    driver.new_request(0, [0, 0])
    assert runner.launch(driver.step({0: [0, 0]})).wait() == [0]


def test_the_sentence_transformers_files_are_followed(tmp_path):
    files = {
        "config.json": BERT | {"matryoshka_dimensions": [8, 16]},
        "modules.json": MODULES[:2],
        "pool/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "sentence_bert_config.json": {"max_seq_length": 100, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q"},
    }
    checkpoint = checkpoint_of(tmp_path, files)
    assert checkpoint.pooling == Pooling("cls", False, False, True, {"q": "query: "}, "q", True, (8, 16))
    assert checkpoint.context_length == 100
    assert checkpoint.identity() != checkpoint_of(tmp_path, {"modules.json": MODULES}).identity()


def test_pooling_lets_a_causal_model_embed_and_generate(tmp_path):
    checkpoint = checkpoint_of(tmp_path, {"config.json": TINY | {"model_type": "llama"}}, pooling="last")
    assert (checkpoint.generates, checkpoint.pooling) == (True, Pooling("last"))


def test_a_cross_encoder_has_a_sigmoid_unless_it_names_another_activation(tmp_path):
    assert checkpoint_of(tmp_path, {"config.json": SCORER}).pooling.sigmoid
    named = {"config_sentence_transformers.json": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    assert not checkpoint_of(tmp_path, named).pooling.sigmoid


@pytest.mark.parametrize(
    ("files", "settings", "named"),
    [
        ({"modules.json": [*MODULES, {"type": "sentence_transformers.models.Dense"}]}, {}, "Dense"),
        ({"pool/config.json": {"pooling_mode_max_tokens": True}}, {}, "mode max"),
        ({"pool/config.json": {"pooling_mode": ["cls", "mean"]}}, {}, r"cls \+ mean"),
        ({"config_sentence_transformers.json": {"truncate_dim": 8}}, {}, "truncate_dim"),
        (
            {"config.json": SCORER | {"id2label": {"0": "a", "1": "b"}}, "modules.json": MODULES[:1]},
            {},
            "one label",
        ),
        (
            {"config.json": BERT | {"architectures": ["BertForTokenClassification"]}},
            {},
            "TokenClassification",
        ),
        ({}, {"pooling": "last"}, "--pooling last"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, files, settings, named):
    with pytest.raises(StartupError, match=named):
        checkpoint_of(
            tmp_path,
            {"config.json": BERT, "modules.json": MODULES, "pool/config.json": {}} | files,
            **settings,
        )


@pytest.mark.parametrize(
    ("options", "named"), [({"chunk_tokens": 8}, "--chunk-tokens"), ({"max_adapters": 1}, "adapters")]
)
def test_an_encoder_refuses_options_that_it_cannot_follow(tmp_path, options, named):
    checkpoint_of(tmp_path, {"config.json": BERT})
    with pytest.raises(StartupError, match=named):
        open_runner(tmp_path, random_weights=True, **options)
