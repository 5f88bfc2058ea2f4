"""With batch invariance, each kernel gives a token the same bits whatever else it is given."""

from itertools import compress, product

import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import attention, convolution, experts, invariance, linear, recurrent, w4a16
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.fp8_ref import FP8, quantize
from kvbaton.worker.kernels.operands import Epilogue, Matrix, Norm
from kvbaton.worker.kvcache.allocator import FIRST_PAGE, pages_for
from tests.worker.kernels import test_recurrent as recurrences
from tests.worker.kernels.conftest import GPU
from tests.worker.kernels.test_linear import check_all_epilogues
from tests.worker.kernels.test_w4a16 import INT4, NVFP4, random_matrix

pytestmark = pytest.mark.gpu
TOKENS = [
    1,
    2,
    5,
    16,
    17,
    33,
    48,
    49,
    64,
    80,
    100,
    128,
    144,
    192,
    256,
    257,
    384,
    385,
    512,
    700,
    1024,
    2047,
    3000,
]
FORMATS = ["bf16", "fp8", "fp8 in blocks", "int4", "nvfp4"]


@pytest.fixture(autouse=True)
def invariant(on_hopper):
    invariance.set_enabled(True)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def weights_in(form, *shape, bias=False, dtype=torch.bfloat16):
    """The weights, and the modules that multiply a dense layer and experts by them."""
    if form in ("int4", "nvfp4"):
        return random_matrix(GPU, INT4 if form == "int4" else NVFP4, *shape, bias=bias), w4a16, w4a16
    weight, scales = normal(*shape, dtype=dtype) * shape[-1] ** -0.5, None
    if form != "bf16":
        values, scales = quantize(weight.flatten(0, -2), 128 * (form != "fp8"))
        weight, scales = values.view(shape), scales.view(*shape[:-1], -1)
    return Matrix(weight, normal(shape[-2], dtype=dtype) if bias else None, scales), linear, experts


def check_subsets(compute, most=4096, counts=TOKENS):
    """`compute` takes a slice of the tokens."""
    whole = compute(slice(0, most))
    assert whole.isfinite().all() and whole.std() > 0
    parts = (slice(most - count - 3, most - 3) for count in counts)
    differ = torch.stack([(compute(part) != whole[part]).any() for part in parts])
    assert list(compress(counts, differ.tolist())) == []


@pytest.mark.parametrize(
    ("form", "outputs", "inputs", "bias", "dtype"),
    [
        *product(FORMATS, [4096], [12288], [False], [torch.bfloat16]),
        *product(FORMATS, [5120], [2880], [True], [torch.bfloat16]),
        ("bf16", 151936, 2048, False, torch.bfloat16),
        ("bf16", 1024, 8192, False, torch.bfloat16),
        ("bf16", 128, 2048, False, torch.bfloat16),
        ("bf16", 5002, 1000, True, torch.bfloat16),
        ("bf16", 6144, 4096, True, torch.float16),
    ],
    ids=str,
)
def test_a_matmul_with_each_epilogue(form, outputs, inputs, bias, dtype):
    matrix, kernels, _ = weights_in(form, outputs, inputs, bias=bias, dtype=dtype)
    x, gain, residual = (
        normal(*shape, dtype=dtype) for shape in ((4096, inputs), (inputs,), (4096, outputs))
    )
    for activation in (None, "silu", "gelu_tanh"):
        epilogue, norm = Epilogue(activation), Norm(gain, 1e-6)
        check_subsets(lambda part, e=epilogue, n=norm: kernels.linear(x[part].clone(), matrix, n, e))
    for scale in (1.0, 0.22):
        epilogue = Epilogue(added=scale)
        check_subsets(
            lambda part, e=epilogue: kernels.linear(x[part].clone(), matrix, None, e, residual[part].clone())
        )


@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 12288), (6144, 4096), (2048, 4096), (1024, 3072)])
def test_cublas_keeps_the_order_for_every_number_of_tokens(outputs, inputs):
    matrix, x, residual = weights_in("bf16", outputs, inputs)[0], normal(8200, inputs), normal(8200, outputs)
    counts = [*range(1, 1100), *range(1100, 8193, 29)]
    check_subsets(lambda part: linear.linear(x[part], matrix), 8200, counts)
    check_subsets(
        lambda part: linear.linear(x[part], matrix, None, Epilogue(added=1.0), residual[part].clone()),
        8200,
        counts,
    )


@pytest.mark.parametrize(("tokens", "outputs"), [(2, 4096), (40, 96), (100, 4096), (600, 512), (600, 4096)])
def test_the_matmuls_are_still_right(tokens, outputs):
    check_all_epilogues(GPU, tokens, outputs, 4096, True, None, "cuda")


def test_a_router_in_float32():
    x, weight = normal(4096, 5120), normal(160, 5120)
    check_subsets(lambda part: linear.float32_linear(x[part], weight))
    torch.testing.assert_close(
        linear.float32_linear(x, weight), x.float() @ weight.float().T, atol=1e-2, rtol=0
    )


@pytest.mark.parametrize("form", FORMATS)
def test_routing_and_experts(form):
    (first, _, kernels), (second, _, _) = weights_in(form, 32, 1024, 1024), weights_in(form, 32, 1024, 512)
    x, logits, shared, gate = normal(4096, 1024), normal(4096, 32), normal(4096, 1024), normal(1, 1024) / 32

    def mixture(part):
        routes = experts.route(x[part], logits[part], Routing(6, True), gate, range(32), True)
        inner = kernels.grouped_matmul(x[part], first, routes, True, "silu")
        outputs = kernels.grouped_matmul(inner, second, routes, False, None)
        experts.add_weighted(total := x[part].clone(), outputs, routes, shared[part], 1.0)
        return torch.cat([total.float(), routes.weights], 1)

    check_subsets(mixture)


@pytest.mark.parametrize(
    ("heads", "dim", "window", "fp8", "sinks"),
    [
        (8, 128, 0, False, False),
        (32, 128, 0, True, False),
        (6, 128, 1500, False, False),
        (16, 64, 128, False, True),
        (16, 64, 0, False, True),
        (8, 256, 0, False, False),
        (4, 256, 1024, True, False),
        (16, 512, 0, False, False),
    ],
    ids=str,
)
def test_attention_in_one_prompt_in_chunks_and_in_decode(heads, dim, window, fp8, sinks):
    length = 20000
    table = FIRST_PAGE + torch.randperm(pages_for(length, 16))[None]
    pool = normal(FIRST_PAGE + table.numel(), 2, 1, 2, 16, dim, dtype=FP8 if fp8 else torch.bfloat16)
    queries, sinks = normal(length, heads, dim) * 2, normal(heads, dtype=torch.float32) if sinks else None

    def attend(*rows):
        batch = recurrences.batch_of(rows, table, 0, "cuda", [0] * len(rows))
        at = torch.cat([torch.arange(start, start + size) for start, size in rows])
        return at, attention.attend(queries[at], pool, 0, batch, None, window, sinks)

    _, whole = attend((0, length))
    assert whole.isfinite().all()
    decodes = [(at, 1) for at in (0, 5, 127, 128, 1023, 1024, 1025, 8191, 8192, 10240, 16384, 19999)]
    steps = [decodes, decodes[-1:], [(at, 1) for at in range(7, length, 71)], [*decodes, (1000, 50), (9, 2)]]
    # The kernel cuts the last tiles of such steps into their segments.
    steps += [[(19000, 30)], [(16300, 200)], [(8100, 1), (10000, 128 * 132 // heads + 70), (0, 77)]]
    for rows in steps:
        at, got = attend(*rows)
        assert at[(got != whole[at]).any(1).cpu()].tolist() == []


@pytest.mark.parametrize("kind", recurrences.REAL)
def test_a_recurrence_in_one_prompt_in_chunks_and_in_decode(kind):
    sizes, page_words = recurrences.REAL[kind], recurrences.REAL_PAGE_WORDS[kind]
    layer = recurrences.layer_on(GPU, recurrences.random_layer(sizes, GPU))
    table = FIRST_PAGE + torch.arange(40)[None]
    projected = normal(700, sizes.channels + sizes.values + sizes.heads * (1 + sizes.delta))

    def run(chunks):
        words, start, results = torch.zeros(FIRST_PAGE + 40, page_words, device="cuda"), 0, []
        for size in chunks:
            batch = recurrences.batch_of([(start, size)], table, 0, "cuda")
            matrices, past = recurrences.states_in(words, batch, sizes)
            given, start = projected[start : start + size].clone(), start + size
            mixed = convolution.convolve(given, layer, past, batch)
            results.append(torch.cat([mixed, recurrent.recur(mixed, given, layer, matrices, batch)], 1))
        return torch.cat(results), words

    whole = run([700])
    for chunks in ([1] * 700, [2, 1, 15, 16, 17, 3, 1, 333, 312]):
        assert all(map(torch.equal, run(chunks), whole))


@pytest.mark.parametrize("kind", recurrences.REAL)
def test_the_recurrence_is_still_right(kind):
    recurrences.compare(GPU, kind, [(9, 1)] * 33 + [(0, 1), (0, 640), (70, 65), (5, 1), (1, 3)], padding=2)
    recurrences.test_a_replayed_run_leaves_the_state_of_its_accepted_tokens_decoded_one_by_one(GPU, kind)
