import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import experts, experts_ref, linear
from kvbaton.worker.kernels import fp8 as quantizer
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.fp8_ref import dequantize, quantize
from kvbaton.worker.kernels.hopper import fp8
from kvbaton.worker.kernels.hopper.nvrtc import compile_kernel
from kvbaton.worker.kernels.launch import is_hopper
from kvbaton.worker.kernels.operands import Matrix
from tests.worker.kernels.conftest import GPU
from tests.worker.kernels.test_linear import check_all_epilogues


@pytest.fixture
def on_hopper():
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "count", "own", "group"),
    [
        (1, 256, range(256), 128),
        (70, 300, range(40, 290), 0),
        (90, 24, range(24), 128),
        (200, 24, range(8, 16), 128),
        (1000, 64, range(64), 0),
        (3000, 64, range(64), 128),
    ],
)
def test_experts_match_the_reference(on_hopper, tokens, count, own, group):
    hidden, width, top = 1040, 208, 4
    logits, x = (torch.rand(tokens, count).argsort(1) - count // 2) / 8, GPU.random(tokens, hidden)
    logits[:, own[0]], logits[:, own[-1]] = -32, 16  # one expert has no token, and one has them all
    routes = experts_ref.route(x, logits, Routing(top, True), None, own, True)
    on_gpu = experts.route(GPU.put(x), GPU.put(logits), Routing(top, True), None, own, False)
    mine = (routes.experts >= own.start) & (routes.experts < own.stop)
    for rows, inputs, activation in ((2 * width, hidden, "gelu_tanh"), (hidden, width, None)):
        uneven = torch.rand(len(own), rows, 1) * (1 + torch.arange(inputs) // 128 % 5) / inputs**0.5
        values, scales = quantize(torch.randn(len(own), rows, inputs) * uneven, group)
        stack, per_token = Matrix(values, None, scales), bool(activation)
        assert isinstance(experts.choose_config(GPU.put(x), GPU.put(stack), on_gpu), fp8.Tile)
        got = experts.grouped_matmul(GPU.put(x), GPU.put(stack), on_gpu, per_token, activation).float().cpu()
        # An input that lies between two FP8 values may go either way, so the reference gets the GPU's choice.
        rounded, token_scales = quantizer.quantize(GPU.put(x), None)
        x = dequantize(rounded, token_scales[:, None]).cpu()
        GPU.check(got[mine], experts_ref.grouped_matmul(x, stack, routes, per_token, activation)[mine])
        assert per_token or not got[~mine].any()
        x = got.where(mine[:, None], torch.nan)
