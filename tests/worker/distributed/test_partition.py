"""Every family, divided between ranks, against `transformers`."""

import random
from functools import partial
from itertools import cycle

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import ModelSettings
from kvbaton.errors import RequestError, StartupError
from kvbaton.worker.distributed.collectives import Ranks
from kvbaton.worker.kvcache.reshard import FULL, STATE, WINDOW, ReshardPlan, our_spans, their_spans
from kvbaton.worker.model_loader.sharded_loader import LoadOptions
from kvbaton.worker.models.build import dry_run
from kvbaton.worker.protocol.scheduler_output import Row, SchedulerOutput
from kvbaton.worker.startup.warmup import largest_steps
from tests import tiny_hybrids
from tests.tiny_minicpm import save_tiny_minicpm
from tests.tiny_models import save_tied_model, save_tiny_model, save_tiny_vision_model
from tests.worker.distributed.together import Together
from tests.worker.models.test_families import (
    DEEPSEEK,
    GEMMA,
    GEMMA4_EDGE,
    GEMMA4_MOE,
    GPT_OSS,
    HALF_ROPE,
    INDEXED,
    MIXTRAL,
    MOE,
    PHI,
    PLAINER,
    SHARING,
)
from tests.worker.runner.driving import Driver, check_logits, imitate_graphs, random_tokens

BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "vocab_size": 321}
FAMILIES = {
    "llama": partial(save_tiny_model, family="llama", **BIASED),
    "mistral": partial(save_tiny_model, family="mistral", sliding_window=21),
    "gemma3": partial(save_tiny_model, family="gemma3_text", **GEMMA),
    "minicpm": save_tiny_minicpm,
    "qwen3_5": partial(tiny_hybrids.save_tiny, family="qwen3_5"),
    "phi3": partial(save_tiny_model, family="phi3", **PHI),
    "qwen3_moe": partial(save_tiny_model, family="qwen3_moe", **MOE | {"num_experts": 8}),
    "fused experts": partial(save_tiny_model, family="qwen3_moe", fused=True, **MOE | {"num_experts": 4}),
    "deepseek_v3": partial(save_tiny_model, family="deepseek_v3", **DEEPSEEK),
    "plain queries": partial(save_tiny_model, family="deepseek_v3", **DEEPSEEK | PLAINER),
    "qwen3_next": partial(tiny_hybrids.save_tiny, family="qwen3_next"),
    "granite": partial(tiny_hybrids.save_tiny, family="granitemoehybrid"),
    "minimax_m2": partial(save_tiny_model, family="minimax_m2", **MIXTRAL | HALF_ROPE),
    "glm_moe_dsa": partial(save_tiny_model, family="glm_moe_dsa", **INDEXED | SHARING),
    "gpt_oss": partial(save_tiny_model, family="gpt_oss", **GPT_OSS),
    "gemma4": partial(save_tiny_model, family="gemma4_text", **GEMMA4_MOE | {"num_experts": 4}),
    "nemotron_h": partial(tiny_hybrids.save_tiny, family="nemotron_h", moe_latent_size=32),
}
WITH_EXPERTS = list(FAMILIES)[6:]
# Each has the kind of cache of a family that stays quick, and is divided between ranks in another quick test.
SLOW = ("gemma3", "qwen3_moe", "plain queries", "qwen3_next")
PROMPT, MORE = 90, 3


def pages_of(driver):
    """A sequence's pages by kind, in the order in which a handoff posts them."""
    hybrid, state_group = driver.hybrid_pages[0], driver.kv_spec.state_group
    first = driver.kv_spec.first_block(driver.computed[0])
    windows = sorted((block, group) for group, block in hybrid if group < state_group and block >= first)
    return {
        FULL: driver.pages[0],
        STATE: [page for (group, _), page in sorted(hybrid.items()) if group == state_group],
        WINDOW: [hybrid[group, block] for block, group in windows],
    }


def hand_off(owner, reader, tokens):
    """Yields the reader's logits for the tokens after the prompt."""
    lending, reading = Driver(owner), Driver(reader)
    random.Random(1).shuffle(reading.free)
    for driver in (lending, reading):
        driver.new_request(0, tokens)
    owner.logits(lending.step({0: tokens[:PROMPT]}))
    reserved = reading.step({0: tokens[:PROMPT]})
    reader.logits(SchedulerOutput(new_requests=reserved.new_requests, page_writes=reserved.page_writes))
    plan, theirs, ours = ReshardPlan(owner.layout, reader.layout), pages_of(lending), pages_of(reading)
    bundles = {FULL: 1, WINDOW: owner.kv_spec.window_groups, STATE: owner.kv_spec.state_pages}
    for kind in filter(theirs.get, bundles):
        for copy in plan.copies(
            kind, bundles[kind], theirs[kind], ours[kind], (owner.dp_rank, reader.dp_rank)
        ):
            source, target = owner.runners[copy.their_rank].pool, reader.runners[copy.our_rank].pool
            sent, received = (copy.theirs, their_spans(copy.cuts)), (copy.ours, our_spans(copy.cuts))
            target.write(copy.ours, source.read(*sent), received[1])
            assert target.checksums(*received) == source.checksums(*sent)
    for token in tokens[PROMPT:]:
        yield reader.logits(reading.step({0: [token]}))[0]


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each in SLOW)) for each in FAMILIES]
)
def test_a_sequence_goes_on_from_any_layout_in_any_other(tmp_path, family):
    model, tokens = FAMILIES[family](tmp_path), random_tokens(PROMPT + MORE)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, PROMPT:]
    layouts = [
        ParallelSizes(),
        ParallelSizes(tp=4),
        ParallelSizes(tp=2),
        ParallelSizes(pp=2),
        ParallelSizes(tp=2, pp=2),
    ]
    layouts += [ParallelSizes(tp=2, dp=2)] * (family in WITH_EXPERTS)
    workers = [Together(tmp_path, sizes, dp_rank=sizes.dp - 1) for sizes in layouts]
    assert len({str(runner.fingerprint) for each in workers for runner in each.runners}) == 1
    for owner, reader in zip(workers, workers[1:] + workers[:1], strict=True):
        found = torch.stack(list(hand_off(owner, reader, tokens)))
        assert (found - expected).abs().max() < 2e-4, (owner.sizes, reader.sizes)
    whole, quarter = (each.runners[0]._params.nbytes for each in workers[:2])
    assert quarter < 0.5 * whole


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next"])
def test_chunks_batches_and_snapshots_across_columns_and_stages(tmp_path, family):
    model = FAMILIES[family](tmp_path)
    check_logits(Together(tmp_path, ParallelSizes(tp=2, pp=2)), model, length=60, tolerance=2e-4)


def test_layers_that_share_kv_divide_by_columns_but_not_by_stages(tmp_path):
    model = save_tiny_model(tmp_path, "gemma4_text", **GEMMA4_EDGE)
    check_logits(Together(tmp_path, ParallelSizes(tp=2)), model, length=60, tolerance=2e-4)
    checkpoint = open_checkpoint(ModelSettings(model=str(tmp_path)), weights=False)
    with pytest.raises(StartupError, match="--pp cannot divide this model"):
        dry_run(checkpoint, torch.float32, LoadOptions(16), ranks=Ranks(ParallelSizes(pp=2)))


@pytest.mark.parametrize("stored", ["head", "differing"])
def test_tied_weights_across_columns_and_stages(tmp_path, stored):
    save_tied_model(tmp_path, stored)
    (driver := Driver(Together(tmp_path, ParallelSizes(tp=2, pp=2)))).new_request(0, [1, 2, 3])
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([[1, 2, 3]])).logits[:, -1]
    torch.testing.assert_close(driver.runner.logits(driver.step({0: [1, 2, 3]})), expected, atol=2e-4, rtol=0)


def test_a_replica_is_unmoved_by_whatever_the_others_run(tmp_path):
    model, worker = FAMILIES["deepseek_v3"](tmp_path), Together(tmp_path, ParallelSizes(dp=3), dp_rank=1)
    shapes = cycle([[], [1] * 7, [], [1, 150], [3, 4]])

    def on_the_spare_slot():
        sizes = next(shapes)
        return SchedulerOutput(rows=[Row(8, 0, size, True) for size in sizes], tokens=[5] * sum(sizes))

    worker.beside = on_the_spare_slot
    check_logits(worker, model, length=60)


def test_random_weights_are_the_same_however_they_are_divided(tmp_path):
    FAMILIES["llama"](tmp_path)
    found = []
    for sizes in (ParallelSizes(), ParallelSizes(tp=2, pp=2)):
        (driver := Driver(Together(tmp_path, sizes, random_weights=True))).new_request(0, [1, 2, 3])
        found.append(driver.runner.logits(driver.step({0: [1, 2, 3]})))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        (
            "llama",
            ParallelSizes(tp=3),
            "tp size of 3 does not divide the model's 2 KV heads; sizes that do: 1, 2, 4$",
        ),
        ("llama", ParallelSizes(tp=8), "4 attention heads; sizes that do: 1, 2, 4$"),
        ("llama", ParallelSizes(pp=3), "2 layers; sizes that work: 1 to 2$"),
        ("llama", ParallelSizes(dp=2), "the model has none; start more workers"),
        ("deepseek_v3", ParallelSizes(tp=2, dp=4), "12 experts; dp sizes that do: 1, 2, 3, 6$"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(tmp_path, family, sizes, message):
    FAMILIES[family](tmp_path)
    checkpoint = open_checkpoint(ModelSettings(model=str(tmp_path)), weights=False)
    decoder = dry_run(checkpoint, torch.float32, LoadOptions(16))
    with pytest.raises(StartupError, match=message):
        decoder.ctx.ranks.check(sizes)


def test_ranks_warm_up_and_pad_their_steps_together(tmp_path, monkeypatch):
    imitate_graphs(monkeypatch)
    model = FAMILIES["qwen3_moe"](tmp_path)
    check_logits(Together(tmp_path, ParallelSizes(2, 2, 2), dp_rank=1, chunk_tokens=192), model, length=40)


def test_every_stage_of_a_vision_model_warms_up_with_the_same_steps(tmp_path):
    save_tiny_vision_model(tmp_path)
    steps = [list(largest_steps(each._bounds())) for each in Together(tmp_path, ParallelSizes(pp=2)).runners]
    assert [step.rows for step in steps[0]] == [step.rows for step in steps[1]]


def test_all_ranks_refuse_to_resume_if_one_has_no_room(tmp_path, monkeypatch):
    model, worker = FAMILIES["llama"](tmp_path), Together(tmp_path, ParallelSizes(tp=2))

    def refused(rank):
        with pytest.raises(RequestError, match="one rank's device has only"):
            worker.runners[rank].controls.set_released(set())

    worker.on_all(lambda rank: worker.runners[rank].controls.set_released({"weights"}))
    with monkeypatch.context() as patch:
        patch.setattr(worker.runners[1]._params, "reload", lambda: torch.empty(2**48))
        worker.on_all(refused)
    worker.on_all(lambda rank: worker.runners[rank].controls.set_released(set()))
    check_logits(worker, model, length=40)
