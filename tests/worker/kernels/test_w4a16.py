"""The kernels for 4-bit weights, against plain matmuls of the dequantized weights."""

import re
from itertools import cycle, product

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from kvbaton.worker.kernels import experts, experts_ref, linear_ref, w4a16, w4a16_ref, w4a16_triton
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.hopper import w4a16 as hopper
from kvbaton.worker.kernels.hopper.nvrtc import compile_kernel
from kvbaton.worker.kernels.operands import Epilogue, Matrix, Norm
from kvbaton.worker.kernels.w4a16_ref import BLOCK, Coding, PackedMatrix
from tests.worker.kernels.conftest import GPU

INT4, NVFP4 = Coding("int4", 128, True), Coding("nvfp4", 16)
CODINGS = [INT4, Coding("int4", 32, True), Coding("int4", 64), Coding("int4", 16), Coding("mxfp4", 32), NVFP4]
DTYPES = torch.bfloat16, torch.float16


def named(coding):
    return "-".join(map(str, coding))


def random_matrix(target, coding, *shape, bias=False):
    """Every code, zero and e4m3 scale occurs, and so do the negative scales of auto-round."""
    *rows, inputs = shape
    width, device, row_scales = inputs + -inputs % BLOCK, target.device, None

    def integers(low, high, across):
        return torch.randint(low, high, (*rows, across), dtype=torch.uint8, device=device)

    groups = width // coding.group
    if coding.kind == "int4":
        scales = (torch.randn(*rows, groups, device=device) * 0.2 / inputs**0.5).to(target.dtype)
        scales = torch.stack([scales, integers(0, 16, groups)], -1).flatten(-2) if coding.zeros else scales
    elif coding.kind == "mxfp4":
        scales = integers(117, 122, groups)
    else:
        scales, row_scales = integers(0, 127, groups), (0.5 + torch.rand(*rows, 1, device=device)) * 1e-4
    biases = target.put(target.random(rows[-1])) if bias else None
    return PackedMatrix(coding, integers(0, 256, width // 2), scales, row_scales, biases)


def check_all_epilogues(target, coding, tokens, outputs, inputs):
    matrix = random_matrix(target, coding, outputs, inputs, bias=True)
    shapes = (tokens, inputs), (inputs,), (tokens, outputs)
    x, gain, residual = (torch.randn(shape, dtype=target.dtype, device=target.device) for shape in shapes)
    norm, weight = Norm(gain, 0.5, 1.0), w4a16_ref.dequantize(matrix, inputs, torch.float32)
    plain, normed = (
        F.linear(each, weight, matrix.bias.float())
        for each in (x.float(), linear_ref.rms_norm(x.float(), norm))
    )
    gate, up = normed.chunk(2, 1)
    expected = [plain, F.silu(gate) * up, F.gelu(gate, approximate="tanh") * up, residual + 0.3 * plain]
    w4a16.linear(x, matrix, None, Epilogue(added=0.3), residual)
    gated = [w4a16.linear(x, matrix, norm, Epilogue(each)) for each in ("silu", "gelu_tanh")]
    for got, wanted in zip([w4a16.linear(x, matrix), *gated, residual], expected, strict=True):
        assert ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 2 * target.tolerance


def check_experts(target, coding, tokens, count, own, hidden, width, top=2, reordered=False):
    logits = (torch.rand(tokens, count).argsort(1) - count // 2) / 8
    logits[:, own[0]], logits[:, own[-1]] = -32, 16  # one expert has no token, and one has them all
    x, shapes = target.random(tokens, hidden), ((2 * width, hidden), (hidden, width))
    stacks = [random_matrix(target, coding, len(own), *shape) for shape in shapes]
    orders = [torch.rand(len(own), inputs).argsort(1).int() for _, inputs in shapes]

    routes = experts_ref.route(x, logits, Routing(top, True), None, own, True)
    on_target = experts.route(target.put(x), target.put(logits), Routing(top, True), None, own, True)
    got, expected = target.put(x), x
    for first, stack, order in zip((True, False), stacks, orders, strict=True):
        weight, per_token = w4a16_ref.dequantize(stack, order.shape[1], torch.float32).cpu(), first
        if reordered:
            weight = weight.gather(2, order.argsort(1)[:, None].expand_as(weight))
            got, per_token = w4a16.reorder_pairs(got, target.put(order), on_target, first), False
        activation = ("gelu_tanh" if reordered else "silu") if first else None
        got = w4a16.grouped_matmul(got, stack, on_target, per_token, activation)
        expected = experts_ref.grouped_matmul(expected, Matrix(weight, None), routes, first, activation)
    target._replace(tolerance=2 * target.tolerance).check(got.view(tokens, -1), expected.view(tokens, -1))


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(hopper, "suits", lambda *_: False)


@pytest.mark.parametrize("coding", CODINGS, ids=named)
def test_dequantizing_gives_the_reference_exactly(target, coding):
    matrix = random_matrix(target, coding, 21, 200)
    assert torch.equal(*(each.dequantize(matrix, 200, target.dtype) for each in (w4a16_triton, w4a16_ref)))


@pytest.mark.parametrize(("coding", "tokens"), [(INT4, 1), (NVFP4, 19), (INT4, 257)], ids=str)
def test_the_portable_matmul_matches(target, portable, coding, tokens):
    if tokens > 256 and target.device == "cpu":
        pytest.skip("the interpreter would take long")
    check_all_epilogues(target, coding, tokens, 44, 140)


@pytest.mark.parametrize(("coding", "reordered"), [(INT4, True), (NVFP4, False)], ids=str)
def test_the_portable_experts_match(target, portable, coding, reordered):
    check_experts(target, coding, 18, 5, range(1, 4), 40, 24, reordered=reordered)


def test_reordering_comes_after_the_norm(target):
    x, norm, order = target.random(3, 72), Norm(target.random(72), 0.5, 1.0), torch.randperm(72).int()
    target.check(w4a16.reorder(*map(target.put, (x, order, norm))), linear_ref.rms_norm(x, norm)[:, order])
    target.check(w4a16.reorder(*map(target.put, (x, order[8:40], None))), x[:, order[8:40]])


@pytest.mark.parametrize(
    ("coding", "dtype"),
    [
        (INT4, torch.bfloat16),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in zip(CODINGS[1:], cycle(DTYPES))),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_hopper_kernels_compile_with_their_products_in_the_background(coding, dtype):
    for config in hopper.CONFIGS:
        _, report = compile_kernel(hopper.kernel_spec(config, dtype, coding))
        assert "Performance Loss" not in report and "injected" not in report, config
        if config == hopper.MATVECS[True]:  # two of its blocks must not fit a multiprocessor
            assert 32 * config.warps * int(re.search(r"Used (\d+) registers", report)[1]) > 32768


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("coding", "dtype"),
    [*product([INT4, Coding("mxfp4", 32), NVFP4], DTYPES), *zip(CODINGS[1:4], cycle(DTYPES))],
    ids=str,
)
def test_the_hopper_kernels_match_in_each_coding(on_hopper, coding, dtype):
    target = GPU._replace(dtype=dtype)
    for tokens, outputs, inputs in ((1, 4112, 4096), (2, 96, 328), (37, 1040, 2880), (300, 4112, 1096)):
        check_all_epilogues(target, coding, tokens, outputs, inputs)
    for tokens in (1, 3, 40):
        check_experts(target, coding, tokens, 6, range(1, 4), 320, 88)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 32, 48, 64, 100, 192, 256, 640, 1100, 4096])
def test_the_chosen_configs_match_at_real_sizes(on_hopper, tokens):
    for outputs, inputs in ((6144, 4096), (24576, 4096), (4096, 12288), (1024, 2048)):
        check_all_epilogues(GPU, INT4, tokens, outputs, inputs)
    check_experts(GPU, INT4, min(tokens, 1100), 160, range(160), 512, 256, top=8, reordered=tokens % 3 == 1)


@pytest.mark.gpu
def test_a_head_takes_several_rounds_of_blocks(on_hopper):
    for tokens in (1, 5):
        check_all_epilogues(GPU, INT4, tokens, 151936, 1024)
