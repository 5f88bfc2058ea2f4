import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import experts, experts_ref, linear
from kvbaton.worker.kernels import fp8 as quantizer
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.fp8_ref import dequantize, quantize
from kvbaton.worker.kernels.hopper import fp8
from kvbaton.worker.kernels.hopper.nvrtc import compile_kernel
from kvbaton.worker.kernels.operands import Matrix
from tests.worker.kernels.conftest import GPU
from tests.worker.kernels.test_experts import distinct_logits
from tests.worker.kernels.test_linear import check_all_epilogues


@pytest.mark.parametrize("tile", [min(fp8.TILES), max(fp8.TILES)], ids=str)
def test_the_kernel_compiles_without_spills_and_with_its_products_in_the_background(tile):
    _, report = compile_kernel(fp8.kernel_spec(tile, torch.bfloat16))
    assert " 0 bytes spill stores" in report and "Performance Loss" not in report and "injected" not in report


@pytest.mark.gpu
@pytest.mark.parametrize("tile", fp8.TILES, ids=str)
def test_each_tile_matches_the_reference(on_hopper, monkeypatch, tile):
    """The last case has several tiles for each block, and a band of tokens that is not full."""
    monkeypatch.setattr(linear, "choose_config", lambda *_: tile)
    check_all_epilogues(GPU._replace(dtype=torch.float16), 3, 48, 96, True, 0, "cuda")
    check_all_epilogues(GPU, 130, 272, 4112, False, 128, "cuda")
    check_all_epilogues(GPU, 2350, 2064, 400, True, 128, "cuda")


def check_experts(logits, own, top, group, sizes=(1040, 208), activation="gelu_tanh", target=GPU):
    """Both projections. The second gets the first's outputs, with NaN for the pairs of other ranks."""
    (hidden, width), x = sizes, target.random(len(logits), sizes[0])
    routes = experts_ref.route(x, logits, Routing(top, True), None, own, True)
    on_gpu = experts.route(target.put(x), target.put(logits), Routing(top, True), None, own, False)
    mine = (routes.experts >= own.start) & (routes.experts < own.stop)
    first = (2 * width if activation else width, hidden, True, activation)
    for rows, inputs, *kind in (first, (hidden, width, False, None)):
        uneven = torch.rand(len(own), rows, 1) * (1 + torch.arange(inputs) // 128 % 5) / inputs**0.5
        values, scales = quantize((torch.randn(len(own), rows, inputs) * uneven).cuda(), group)
        given, stack = target.put(x), Matrix(values, None, scales)
        assert isinstance(experts.choose_config(given, stack, on_gpu), fp8.Tile)
        got = experts.grouped_matmul(given, stack, on_gpu, *kind).float().cpu()
        # An input that lies between two FP8 values may go either way, so the reference gets the GPU's choice.
        rounded, token_scales = quantizer.quantize(given, None)
        x = dequantize(rounded, token_scales[:, None]).cpu()
        expected = experts_ref.grouped_matmul(x, Matrix(values.cpu(), None, scales.cpu()), routes, *kind)
        if mine.any():
            target.check(got[mine], expected[mine])
        x = got.where(mine[:, None], torch.nan)
    assert not got[~mine].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "count", "own", "top", "group"),
    [
        (1, 256, range(256), 8, 128),
        (70, 300, range(40, 290), 22, 0),
        (60, 24, range(24), 6, 128),
        (200, 24, range(8, 16), 4, 128),
        (600, 64, range(64), 10, 0),
        (3000, 64, range(64), 3, 128),
    ],
)
def test_experts_match_the_reference(on_hopper, tokens, count, own, top, group):
    logits = distinct_logits(tokens, count)
    logits[:, own[0]], logits[:, own[-1]] = -32, 24  # one expert has no token, and one has them all
    check_experts(logits, own, top, group)


@pytest.mark.gpu
def test_wide_experts_without_a_gate_match_in_float16(on_hopper):
    check_experts(
        distinct_logits(5, 4), range(4), 3, 128, (7168, 2048), None, GPU._replace(dtype=torch.float16)
    )


@pytest.mark.gpu
def test_a_rank_whose_experts_get_no_token_gives_zeros(on_hopper):
    check_experts(torch.arange(8.0)[None], range(4), 2, 128)
