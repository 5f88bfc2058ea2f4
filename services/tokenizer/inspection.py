"""Says how the API server would read a model's prompts and answers, for `kvbaton check`."""

from collections.abc import Mapping

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.settings import TokenizerSettings

from .model_info import load_model
from .reasoning_parsers.registry import REASONING_PARSERS
from .tool_parsers.registry import TOOL_PARSERS


def inspect(settings: TokenizerSettings, checkpoint: Checkpoint, *, needs_tokenizer: bool) -> dict[str, str]:
    """Lines to show, by their labels. Refuses what start-up would."""
    if not (
        needs_tokenizer
        or any(checkpoint.folder.glob("*token*.model"))
        or (checkpoint.folder / "tokenizer.json").is_file()
    ):
        return {"parsers": "unknown, since the folder has no tokenizer"}
    model = load_model(settings, checkpoint)
    if settings.skip_tokenizer or not checkpoint.generates:
        return {}
    if not model.template.source:
        return {
            "parsers": "none; it has no chat template, so it serves completions, and chat with --chat-template"
        }
    calls = _name(settings.tool_call_parser, TOOL_PARSERS, model.tool_parser)
    reasoning = _name(settings.reasoning_parser, REASONING_PARSERS, model.reasoning_parser)
    return {"parsers": f"tool calls: {calls}; reasoning: {reasoning}"}


def _name(asked: str, parsers: Mapping[str, object], chosen: object) -> str:
    """Several names may stand for one parser."""
    return next((name for name in (asked, *parsers) if name in parsers and parsers[name] is chosen), "none")
