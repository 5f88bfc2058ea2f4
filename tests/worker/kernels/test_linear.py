from itertools import product

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from kvbaton.worker.kernels import elementwise, linear, linear_ref, matmul
from kvbaton.worker.kernels.compile_ahead import compile_only
from kvbaton.worker.kernels.fp8_ref import dequantize, fake_quantize, quantize
from kvbaton.worker.kernels.matmul import MatmulConfig
from kvbaton.worker.kernels.matmul_tma import TmaConfig
from kvbaton.worker.kernels.matvec import MatvecConfig
from kvbaton.worker.kernels.operands import Epilogue, Matrix, Norm
from tests.worker.kernels.conftest import GPU

# The kernel config, tokens, outputs, inputs, bias, and in FP8 the inputs that share a scale, where 0 is all.
CASES = [
    (None, 3, 76, 2120, True, None),
    (MatvecConfig(2, 4096, 4), 1, 64, 2048, False, None),
    (MatvecConfig(4, 1024, 4), 1, 38, 4102, True, None),
    (MatvecConfig(8, 2048, 8), 1, 38, 4128, True, 0),
    (MatvecConfig(4, 1024, 4), 1, 20, 1200, False, 128),
    (MatmulConfig(16, 32, 128, 2, 3), 3, 76, 520, True, None),
    (MatmulConfig(16, 64, 256, 4, 4), 3, 140, 512, True, 0),
    (MatmulConfig(16, 64, 256, 4, 4), 2, 16, 12288, False, 0),
    (MatmulConfig(16, 64, 256, 4, 4), 20, 76, 300, True, 128),
    (MatmulConfig(16, 64, 128, 4, 3), 70, 144, 96, False, 32),
    (TmaConfig(64, 128, 64, 4, 3), 200, 416, 208, False, None),
    (TmaConfig(64, 128, 128, 4, 3), 70, 288, 144, False, 0),
]


def check_all_epilogues(target, tokens, outputs, inputs, bias, group, device="cpu"):
    """The references run on `device`."""
    uneven = torch.rand(outputs, 1) * (1 + torch.arange(inputs) // 32 % 5)
    weight = (target.random(outputs, inputs) * uneven / inputs**0.5).to(device, target.dtype).float()
    shapes = (tokens, inputs), (inputs,), (tokens, outputs), (outputs,)
    x, gain, residual, biases = (target.random(*shape).to(device) for shape in shapes)
    values, scales = (weight, None) if group is None else quantize(weight, group)
    layer, norm = Matrix(values, biases if bias else None, scales), Norm(gain, 0.5, 1.0)
    rounds = tokens > 1 and group is not None
    plain, normed = (
        F.linear(
            fake_quantize(each) if rounds else each,
            weight if group is None else dequantize(values, scales),
            layer.bias,
        )
        for each in (x, linear_ref.rms_norm(x, norm))
    )
    gate, up = normed.chunk(2, 1)
    expected = [
        plain,
        normed,
        F.silu(gate) * up,
        F.gelu(gate, approximate="tanh") * up,
        residual + 0.3 * plain,
    ]
    x, norm, layer, residual = map(target.put, (x, norm, layer, residual))
    linear.linear(x, layer, None, Epilogue(added=0.3), residual)
    gated = [linear.linear(x, layer, norm, Epilogue(each)) for each in ("silu", "gelu_tanh")]
    got = [linear.linear(x, layer), linear.linear(x, layer, norm), *gated, residual]
    # An input that lies between two FP8 values may go either way.
    target = target._replace(tolerance=max(target.tolerance, 1e-3 * rounds))
    for ours, theirs in zip(got, expected, strict=True):
        target.check(ours.flatten(), theirs.flatten().cpu())


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{type(case[0]).__name__}{case[1:]}")
def test_each_kernel_matches_the_reference(target, monkeypatch, case):
    monkeypatch.setattr(linear, "choose_config", lambda *_: case[0])
    monkeypatch.setattr(matmul, "BAND", 3)  # so that a few tiles make a whole band and a part
    check_all_epilogues(target, *case[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "group"), list(product([1, 5, 32, 50, 100, 250, 500, 1100], [None, 0, 128]))
)
def test_the_chosen_configs_match_the_reference_at_a_real_width(tokens, group):
    torch.manual_seed(0)
    check_all_epilogues(GPU, tokens, 4096, 4096, False, group, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "bias"),
    [(2, 48, 128, True), (17, 4112, 1104, True), (48, 24576, 4096, False), (33, 33008, 3008, True)],
)
def test_the_hopper_matmul_matches_the_reference(
    on_hopper, monkeypatch, dtype, tokens, outputs, inputs, bias
):
    monkeypatch.setattr(linear, "_by_cublas", lambda *_: pytest.fail("cuBLAS was chosen"))
    check_all_epilogues(GPU._replace(dtype=dtype), tokens, outputs, inputs, bias, None, "cuda")


@pytest.mark.gpu
def test_kernels_that_are_compiled_ahead_do_not_run_and_are_then_ready(monkeypatch):
    from triton import knobs

    x, norm = GPU.put(GPU.random(3, 136)), GPU.put(Norm(GPU.random(136), 0.5))
    residual = torch.zeros_like(x)
    with compile_only(x.device):
        elementwise.add_norm(residual, x, norm)
    assert not residual.any()
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("it was compiled again"))
    elementwise.add_norm(residual, x, norm)
    GPU.check(residual, linear_ref.rms_norm(x, norm).float().cpu())


def test_a_normed_input_is_added_to_the_residual(target):
    x, norm = target.random(3, 72), Norm(target.random(72, scale=0.3), 0.5, 1.0)
    got = target.put(expected := target.random(3, 72))
    elementwise.add_norm(got, target.put(x), target.put(norm), 0.7)
    linear_ref.add_norm(expected, x, norm, 0.7)
    target.check(got, expected)
