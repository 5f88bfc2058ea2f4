import pytest
import torch

from kvbaton.worker.multimodal.idefics3 import Idefics3Tower
from kvbaton.worker.protocol.scheduler_output import Extras, MultimodalInput, Sampling
from tests.tiny_models import save_tiny_model, save_tiny_vision_model
from tests.worker.runner.driving import (
    DEVICES,
    Driver,
    continuation,
    logits_on_a_schedule,
    open_runner,
    random_tokens,
)


@pytest.mark.parametrize("device", DEVICES)
def test_tiles_match_transformers_and_each_is_computed_once(tmp_path, device, monkeypatch):
    model = save_tiny_vision_model(tmp_path)
    runner = open_runner(tmp_path, device=device, dtype="float32")
    tiles = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tokens, starts = random_tokens(30, vocabulary=250), (2, 6, 15)
    for start in starts:
        tokens[start : start + 4] = [model.config.image_token_id] * 4
    pixels = (tiles / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.3, 0.5, 0.4])
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), pixel_values=pixels.permute(0, 3, 1, 2)[None]).logits[0]
    mm_inputs = tuple(
        MultimodalInput(at, 4, "pixels", tile.numpy().tobytes(), b"%d" % at, (32, 32))
        for at, tile in zip(starts, tiles, strict=True)
    )
    batches, forward = [], Idefics3Tower.encode
    monkeypatch.setattr(Idefics3Tower, "encode", lambda self, x: batches.append(len(x)) or forward(self, x))
    schedule = [{0: 2}, {0: 5, 1: 29}, {0: 1, 1: 1}, {0: 8}, {0: 13}, {0: 1}]
    for _, position, logits in logits_on_a_schedule(
        runner, [tokens] * 2, schedule, [Extras(mm_inputs=mm_inputs)] * 2
    ):
        torch.testing.assert_close(logits, expected[position], atol=1e-4, rtol=1e-4)
    assert batches == [3]
    runner.steps.mm_inputs.drop_features()

    driver = Driver(runner)  # a prefix hit that ends inside the second tile
    driver.new_request(0, tokens, extras=Extras(mm_inputs=mm_inputs))
    runner.logits(driver.step({0: tokens[:8]}))
    runner.steps.mm_inputs.drop_features()
    step = driver.step({0: tokens[8:]})
    driver.new_request(0, tokens, extras=Extras(mm_inputs=mm_inputs))
    step.new_requests = driver.new_requests
    torch.testing.assert_close(runner.logits(step)[0].cpu(), expected[-1], atol=1e-4, rtol=1e-4)
    assert batches[1:] == [2, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_of_embeddings_matches_transformers_and_is_not_penalised(tmp_path, device):
    model = save_tiny_model(tmp_path, "llama")
    vectors = torch.randn(1, 3, 64, generator=torch.Generator().manual_seed(0)) * 0.1
    options = {"max_new_tokens": 12, "eos_token_id": None, "repetition_penalty": 5.0}
    expected = model.generate(inputs_embeds=vectors, **options)[0].tolist()
    driver = Driver(open_runner(tmp_path, device=device, dtype="float32"))
    extras = Extras(mm_inputs=(MultimodalInput(0, 3, "embeddings", vectors.numpy().tobytes()),))
    assert (
        continuation(driver, 0, expected[:1] * 3, Sampling(repetition_penalty=5.0), 12, extras=extras)[0]
        == expected
    )
