"""SmolLM2 through real processes, against transformers."""

import pytest
from transformers import AutoTokenizer

from kvbaton.client import request
from testing.oracle import likeliest
from testing.served import Served, metrics, wait_until
from tests.e2e.probes import ON_CPU, SMOLLM

PAGE, CHUNK, NEW = 16, 48, 8
LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 95, 96, 97, 145]
TEXT = """The harbour master wrote down every ship that came in, with its cargo, its captain and the weather.
In winter the list was short. Fog lay on the water for days, and the fishermen mended nets in the church hall
while their children learned to read from old tide tables. In spring the first ferry brought seed, letters and
a teacher, who had expected a town and found eleven houses. She stayed for forty years, and afterwards nobody
could remember who had lit the lamp on the pier before she took the job on herself. When she died they found
notebooks under her bed, full of the names of birds, and the dates on which each kind had come back."""
LAYOUTS = {
    "ucx": ("--transport", "ucx"),
    "grpc and the plain loop": ("--transport", "grpc", "--no-overlap"),
    "unified": ("--unified", 1),
}


@pytest.fixture(scope="module")
def prompts():
    tokens = AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT * 2)
    return [tokens[index : index + length] for index, length in enumerate(LENGTHS)] + [[tokens[1]] * 40]


@pytest.mark.parametrize(
    "layout", ["ucx", *(pytest.param(each, marks=pytest.mark.slow) for each in list(LAYOUTS)[1:])]
)
def test_greedy_output_equals_transformers_alone_and_sixteen_at_once(layout, prompts):
    options = {"max_tokens": NEW, "temperature": 0, "ignore_eos": True}
    with Served(SMOLLM, *ON_CPU, "--chunk-tokens", CHUNK, "--page-size", PAGE, *LAYOUTS[layout]) as mesh:
        before = {name: metrics(worker.metrics_address) for name, worker in mesh.workers().items()}
        assert not any(each["kvbaton_computed_tokens_total"] for each in before.values())
        alone = [list(mesh.client.generate(prompt, **options).token_ids) for prompt in prompts]
        expected = [likeliest(SMOLLM, *each) for each in zip(prompts, alone, strict=True)]
        assert alone == expected and set(map(len, alone)) == {NEW}
        wait_until(lambda: mesh.pages_held() == 0)
        assert mesh.client.flush_cache().pages > 0
        together = mesh.client.generate_batch(request(prompt, **options) for prompt in prompts)
        assert [list(answer.token_ids) for answer in together] == expected
        if "decode-0" in before:
            # Decode was right without computing one prompt token, so the pages did move.
            decode = mesh.workers()["decode-0"]
            computed = [
                each["kvbaton_computed_tokens_total"]
                for each in (before["decode-0"], metrics(decode.metrics_address))
            ]
            assert computed[1] - computed[0] == 2 * len(prompts) * (NEW - 1)
            assert decode.pages_received == 2 * sum(-(-len(prompt) // PAGE) for prompt in prompts)
            assert decode.transport in (("cma", "tcp") if layout == "ucx" else ("grpc",))
        again = mesh.client.generate(prompts[-2], **options)
        assert (again.cached_tokens, list(again.token_ids)) == (144, expected[-2])


@pytest.mark.slow
def test_32_streams_on_a_pool_that_holds_a_quarter_of_them_say_what_they_say_unloaded():
    tokens = AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT)
    requests = [
        request(
            tokens[index : index + 12],
            max_tokens=20,
            ignore_eos=True,
            temperature=index % 2 * 0.7,
            seed=index,
        )
        for index in range(32)
    ]
    with Served(SMOLLM, *ON_CPU, "--kv-tokens", 8 * 32, "--reserve-tokens", 0) as mesh:
        loaded = mesh.client.generate_batch(requests)
        unloaded = [
            answer for at in range(0, 32, 8) for answer in mesh.client.generate_batch(requests[at : at + 8])
        ]
        assert [answer.text for answer in loaded] == [answer.text for answer in unloaded]
        assert sum(answer.retractions for answer in unloaded) == 0
        assert sum(answer.retractions for answer in loaded) == mesh.workers()["decode-0"].retractions > 0
        wait_until(lambda: mesh.pages_held() == 0)
        assert "LEAK" not in mesh.log
