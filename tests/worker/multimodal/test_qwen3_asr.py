import pytest
import torch

from kvbaton.config.parallel import ParallelSizes
from kvbaton.worker.protocol.scheduler_output import Extras, MultimodalInput
from tests.tiny_qwen_asr import save_tiny_qwen_asr, sound
from tests.worker.distributed.together import Together
from tests.worker.runner.driving import imitate_graphs, logits_on_a_schedule, open_runner


@pytest.mark.parametrize("where", ["cpu", "ranks", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logits_match_transformers_after_a_warm_up(tmp_path, monkeypatch, where):
    oracle, clip = save_tiny_qwen_asr(tmp_path), sound(9.37)
    inputs, expected, windows = oracle.inputs(clip), oracle.logits(clip), []
    tokens, frames = inputs["input_ids"][0].tolist(), inputs["input_features"][0, :, :937].T
    at = tokens.index(oracle.model.config.audio_token_id)
    for window, length in zip(frames.split(800), (104, 18), strict=True):
        windows.append(
            MultimodalInput(at, length, "spectrogram", window.numpy().tobytes(), b"%d" % at, window.shape)
        )
        at += length
    if where == "ranks":
        runner = Together(tmp_path, ParallelSizes(2, 2))
    else:
        if where == "cpu":
            imitate_graphs(monkeypatch)
        dtype = "float32" if where == "cpu" else "float16"
        runner = open_runner(
            tmp_path, device=where, dtype=dtype, chunk_tokens=128, max_running=2, pacing=False
        )
    schedule, tolerance = [{0: 50}, {0: 70}, {0: len(tokens)}], 5e-2 if where == "cuda" else 2e-4
    for _, position, logits in logits_on_a_schedule(
        runner, [tokens], schedule, [Extras(mm_inputs=tuple(windows))]
    ):
        torch.testing.assert_close(logits, expected[position], atol=tolerance, rtol=tolerance)
