import json
import random
import re
from array import array
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher, LLParserLimits

from kvbaton.errors import RequestError
from kvbaton.worker.protocol.scheduler_output import PENDING, LogprobsParams, Sampling, ScheduledLogprobs
from kvbaton.worker.structured_output import grammar as grammars
from kvbaton.worker.structured_output import masks
from kvbaton.worker.structured_output.matcher import Matcher
from tests.tiny_models import save_tiny_model, save_tiny_tokenizer
from tests.worker.runner.driving import DEVICES, Driver, continuation, open_runner, random_tokens

PROMPT, END = random_tokens(9), 2
STOPS = frozenset({END})
PATTERN = r"[a-f]{12}-[0-9]{3,5}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_tiny_model(path, "qwen3")
    return path


@pytest.fixture(scope="module")
def tokenizer(folder):
    return save_tiny_tokenizer(folder)


@pytest.fixture(scope="module", params=DEVICES)
def runner(request, folder, tokenizer):
    return open_runner(folder, device=request.param, dtype="float32")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No batch scheduler is here to handle a late mask."""
    monkeypatch.setattr(masks, "STEP_SECONDS", 60)


def bound(runner, pattern=PATTERN, **options):
    grammar = runner.controls.compile_grammar(LLMatcher.grammar_from_regex(pattern), [END])
    return Sampling(**{"temperature": 1.0, "stop_token_ids": STOPS} | options, grammar=grammar)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 3, "top_p": 0.5, "repetition_penalty": 1.5},
        {"logit_bias": ((300, 100.0), (END, 100.0))},
        {"min_tokens": 100},
        {"stop_token_ids": frozenset()},
        {"processor": lambda prompt, output, logits: logits.fill_(torch.nan)},
    ],
)
def test_output_follows_its_grammar_and_steps_past_the_end_raise_nothing(runner, tokenizer, options):
    tokens, faults = continuation(Driver(runner), 0, PROMPT, bound(runner, **options), 22)
    assert re.fullmatch(PATTERN, tokenizer.decode(tokens[: tokens.index(END)], skip_special_tokens=False))
    assert not any(faults)


def test_a_sequence_that_is_added_again_goes_on_within_its_grammar(runner):
    driver, sampling = Driver(runner), bound(runner, seed=5)
    whole, _ = continuation(driver, 0, PROMPT, sampling, 16)
    assert continuation(driver, 0, PROMPT + whole[:10], sampling, 6, len(PROMPT))[0] == whole[10:]


def test_end_tokens_that_do_not_stop_a_sequence_leave_its_grammar_whole(runner):
    driver, sampling = (
        Driver(runner),
        bound(runner, "a+", stop_token_ids=frozenset(), logit_bias=((END, 100.0),)),
    )
    tokens, faults = continuation(driver, 0, PROMPT, sampling, 4)
    assert (tokens[1:], any(faults)) == ([END] * 3, False)
    assert continuation(driver, 0, PROMPT + tokens, sampling, 2, len(PROMPT)) == ([END] * 2, [[], []])


def test_a_failure_stays_with_its_row(runner, tokenizer):
    def fails(prompt, output, logits):
        if len(output) == 2:
            raise KeyError("third")

    driver = Driver(runner)
    samplings = [Sampling(processor=fails), bound(runner), Sampling(), bound(runner)]
    alone = [continuation(driver, 0, PROMPT, each, 4)[0] for each in samplings[1:3]]
    for slot, sampling in enumerate(samplings):  # the last comes with output that its grammar forbids
        driver.new_request(slot, PROMPT, sampling, len(PROMPT) - (slot == 3))
    steps = [runner.launch(driver.step(dict.fromkeys(range(4), PROMPT)))]
    steps += [runner.launch(driver.step({slot: [PENDING] for slot in range(4)})) for _ in range(3)]
    assert [[step.wait()[row] for step in steps] for row in (1, 2)] == alone
    early, late = [(3, "grammar")], [(0, "logit_processor"), (3, "grammar")]
    assert [[fault[:2] for fault in step.faults()] for step in steps] == [early, early, late, late]
    assert steps[2].faults()[0].problem == "KeyError: 'third'"


def test_a_processor_sees_the_sequence_and_the_bias_and_no_step_past_the_end(runner):
    calls = []

    def counts_down(prompt, output, logits):
        calls.append((prompt, output, int(logits.argmax())))
        logits[output[-1] - 1] = 1e6

    sampling = Sampling(stop_token_ids=STOPS, logit_bias=((77, 100.0),), processor=counts_down)
    assert continuation(Driver(runner), 0, [*PROMPT, 5], sampling, 5, len(PROMPT))[0][:3] == [4, 3, END]
    assert calls == [(PROMPT, output, 77) for output in ([5], [5, 4], [5, 4, 3])]


def test_a_bias_changes_the_token_of_its_own_row_and_no_logprob(runner):
    driver = Driver(runner)
    for slot, sampling in enumerate([Sampling(), Sampling(logit_bias=((7, 100.0),)), bound(runner, "a")]):
        driver.new_request(slot, PROMPT, sampling)
    step = driver.step(dict.fromkeys(range(3), PROMPT))
    scheduled = [
        ScheduledLogprobs(row, len(PROMPT) - 1, [], True, LogprobsParams(token_ids=(7,))) for row in range(3)
    ]
    launched = runner.launch(replace(step, logprobs=scheduled))
    assert [token == 7 for token in launched.wait()] == [False, True, False]
    chosen = [scores[0].chosen_logprobs[0] for scores in launched.logprobs()]
    assert chosen == pytest.approx([launched.logprobs()[1][0].logprob] * 3, abs=1e-4)
    assert continuation(driver, 1, PROMPT, Sampling(), 1)[0] == launched.wait()[:1]


def test_grammars_are_cached_and_bad_ones_are_named(runner):
    compile_grammar = runner.controls.compile_grammar
    schema = LLMatcher.grammar_from_json_schema(json.dumps({"type": "object"}))
    assert (
        compile_grammar(schema, [END]) is compile_grammar(schema, [END]) is not compile_grammar(schema, [1])
    )
    for grammar, ends, named in [
        ("start: /a(/", [END], "unclosed"),
        ("{", [END], "valid"),
        (schema, [], "end"),
    ]:
        with pytest.raises(RequestError, match=named):
            compile_grammar(grammar, ends)


def test_a_grammar_needs_a_tokenizer(tmp_path):
    save_tiny_model(tmp_path, "llama")
    with pytest.raises(RequestError, match="tokenizer"):
        bound(open_runner(tmp_path))


def test_a_sequence_that_wears_out_the_shared_lexer_fails_alone(runner, tokenizer, monkeypatch):
    monkeypatch.setattr(grammars, "_LIMITS", LLParserLimits(max_lexer_states=400, verbose_errors=False))
    grammar = bound(runner, "[ab]*a[ab]{14}").grammar

    def follow(matcher, text):
        for letter in text:
            matcher.output += tokenizer.encode(letter, add_special_tokens=False).ids
            while not matcher.settled:
                matcher.work(1)
        return matcher.problem

    modest, greedy = Matcher(grammar, []), Matcher(grammar, [])
    assert "states" in follow(greedy, random.Random(0).choices("ab", k=600))
    assert follow(modest, "bbb") == follow(Matcher(grammar, []), "bbb") == ""


@pytest.mark.parametrize("device", DEVICES)
def test_masks_work_where_the_tokenizer_has_more_tokens_than_the_model(tmp_path, device):
    save_tiny_model(tmp_path, "qwen3", vocab_size=300)
    tokenizer = save_tiny_tokenizer(tmp_path, [f"<extra {number}>" for number in range(90)])
    runner, (a, b) = open_runner(tmp_path, device=device, dtype="float32"), tokenizer.encode("ab").ids
    only = {
        "allowed_token_ids": array("i", [a, b]).tobytes(),
        "bad_words": array("i", [a, a, -1, b, b, -1]).tobytes(),
    }
    driver = Driver(runner)
    for slot, sampling in enumerate(
        [Sampling(**only), bound(runner, "b[a-z]{9}", **only), bound(runner, "c{9}")]
    ):
        driver.new_request(slot, PROMPT, sampling)
    steps = [runner.launch(driver.step(dict.fromkeys(range(3), PROMPT)))]
    steps += [runner.launch(driver.step({slot: [PENDING] for slot in range(3)})) for _ in range(3)]
    texts = [tokenizer.decode([step.wait()[row] for step in steps]) for row in range(3)]
    assert texts in (["abab", "baba", "cccc"], ["baba", "baba", "cccc"])
    assert not any(step.faults() for step in steps)
