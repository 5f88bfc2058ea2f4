"""The reasoning formats, and the choice of one for a model."""

from kvbaton.errors import StartupError

from .base import ReasoningFormat

THINK_TAGS = ReasoningFormat("<think>", "</think>", forced_close="\n</think>\n\n")
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA4 = ReasoningFormat("<|channel>thought\n", "<channel|>", forced_close="\n<channel|>", repeats=True)

_RESPONSE = "<|open|>response<|sep|>$text<|close|>response<|sep|>"
KIMI_K3 = ReasoningFormat(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    clue="<|end_of_msg|>",
    layouts=(f"{_RESPONSE}<|close|>message<|sep|>", f"{_RESPONSE}$calls<|close|>message<|sep|>"),
    also_closes=r"<\|open\|>response<\|sep\|>",
    markup=r"<\|(?:open|close)\|>(?:response|message)<\|sep\|>",
)

_HEADER_END = r"[^<]{0,200}(?:<\|constrain\|>[^<]{0,32})?<\|message\|>"
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    clue="<|channel|>analysis",
    resume="<|start|>assistant",
    layouts=(
        "<|channel|>final<|message|>$text",
        "$calls",
        "<|channel|>commentary<|message|>$text<|end|><|start|>assistant$calls",
    ),
    repeats=True,
    markup=rf"<\|start\|>assistant|<\|(?:end|call|return)\|>|<\|channel\|>{_HEADER_END}",
    # The tools that gpt-oss was trained with, and that no request has offered.
    hides=rf"(?:<\|channel\|>\w{{1,16}})? to=(?:python|browser)(?:[.\w]{{0,16}}<\|channel\|>)?{_HEADER_END}",
)

# By the names that --reasoning-parser takes, which are vLLM's. Detection takes the first that matches.
REASONING_PARSERS: dict[str, ReasoningFormat] = {
    "openai_gptoss": HARMONY,
    "gemma4": GEMMA4,
    "kimi_k3": KIMI_K3,
    "mistral": MISTRAL,
    **dict.fromkeys(
        (
            "qwen3",
            "deepseek_r1",
            "deepseek_v3",
            "deepseek_v4",
            "glm45",
            "kimi_k2",
            "minimax_m2",
            "nemotron_v3",
        ),
        THINK_TAGS,
    ),
}


def check_reasoning_parser_name(name: str) -> None:
    if name not in (names := ("auto", "none", *sorted(REASONING_PARSERS))):
        raise StartupError(f"--reasoning-parser must be one of {', '.join(names)}, not {name!r}")


def select_reasoning_parser(name: str, template: str) -> ReasoningFormat | None:
    """The named format, or for "auto" the one that the chat template shows."""
    check_reasoning_parser_name(name)
    if name != "auto":
        return REASONING_PARSERS.get(name)
    shown = (
        form
        for form in REASONING_PARSERS.values()
        if any(clue in template for clue in ([form.clue] if form.clue else [form.open, form.close]))
    )
    return next(shown, None)
