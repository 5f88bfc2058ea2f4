"""The public suite canitoolcall, judged by its own checks. Its package has the cases."""

import random
from itertools import pairwise

import pytest
from canitoolcall.checks import run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from tests.tokenizer.formats_kit import Output
from tests.tokenizer.scripted import END

FAMILIES, CASES = load_families(), load_fixtures()
# The parsers for each model, by the first of these that its name has.
PARSERS = {
    "DeepSeek-V3-0324": ("deepseek_v3", "deepseek_v3"),
    "DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3"),
    "DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3"),
    "DeepSeek-V4-": ("deepseek_v4", "deepseek_v4"),
    "DeepSeek-V4.1": ("deepseek_v41", "deepseek_v4"),
    "gemma-4": ("gemma4", "gemma4"),
    "GLM-4.5": ("glm45", "glm45"),
    "GLM-": ("glm47", "glm45"),
    "gpt-oss": ("openai", "openai_gptoss"),
    "Kimi-K2": ("kimi_k2", "kimi_k2"),
    "Kimi-K3": ("kimi_k3", "kimi_k3"),
    "Llama-3": ("llama3_json", None),
    "Llama-4": ("llama4_pythonic", None),
    "Mistral-7B": ("mistral_v3", None),
    "Magistral-Small-2506": ("mistral", "qwen3"),
    "mistralai/": ("mistral", "mistral"),
    "Qwen3-Coder": ("qwen3_coder", None),
    "Qwen3-": ("hermes", "qwen3"),
    "Qwen3.": ("qwen3_coder", "qwen3"),
}
# These want the space before a call trimmed. Two other cases of their family, and the suite's own rule, want it kept.
DIFFER_IN_WHITESPACE = {"gemma4/vllm-text-before-call"}


def as_result(reading):
    calls = tuple(ParsedToolCall(name, arguments) for name, arguments in reading.calls)
    return ParseResult(content=reading.content, reasoning_content=reading.reasoning, tool_calls=calls)


def observe(case):
    model, whole = case.models[0], "truncated" not in case.tags
    prompt_end = case.generation_prompt
    if prompt_end is None:
        (reference,) = (each for each in FAMILIES[case.family].reference_models if each.repo == model)
        prompt_end = reference.default_generation_prompt
    parsers = next(parsers for part, parsers in PARSERS.items() if part in model)
    output = Output(*parsers, prompt_end, tools=list(case.tools), separate_reasoning=True)
    tokens, text = output.encode(case.raw_output) + [END] * whole, case.raw_output
    cuts = sorted(random.Random(case.id).choices(range(len(text)), k=len(text) // 8))
    streams = {
        "token": output.read_tokens([[token] for token in tokens]),
        "one": output.read_chunks([text], whole),
        "rand:1:8": output.read_chunks([text[a:b] for a, b in pairwise([0, *cuts, None])], whole),
        "char:1": output.read_chunks(text, whole),
    }
    return Observation(as_result(output.read_tokens([tokens])), {k: as_result(v) for k, v in streams.items()})


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_every_case_passes_streamed_and_not(family):
    cases, problems = [case for case in CASES if case.family == family], {}
    for case in cases:
        allowed = (Status.PASS, Status.SOFT_PASS) if case.id in DIFFER_IN_WHITESPACE else (Status.PASS,)
        if rows := [
            row for row in run_checks(case, FAMILIES[family], observe(case)) if row.status not in allowed
        ]:
            problems[case.id] = f"{rows[0].check}, {rows[0].strategy}: {rows[0].detail}"
    assert len(cases) > 30 and not problems, "\n".join(f"{case}: {text}" for case, text in problems.items())
