"""Where checkpoints keep a language model's weights, alone or inside a larger model."""

# What comes before "layers.". The first is assumed where there are no files to tell.
ROOTS = (
    "model.",
    "model.text_model.",
    "model.language_model.",
    "language_model.model.",
    "thinker.model.",
    "backbone.",
    "",
)
_WRAPPED = "language_model.model.", "thinker.model."  # the head is beside these, not at the top


def head_of(root: str) -> str:
    """The module of the LM head."""
    return (root.removesuffix("model.") if root in _WRAPPED else "") + "lm_head"


def is_head(weight: str) -> bool:
    return weight.endswith("lm_head.weight")


def spellings(module: str) -> list[str]:
    """The names that a checkpoint may have for a module that was named without its files."""
    if module == head_of(ROOTS[0]):
        return [head_of(root) for root in ROOTS]
    if module.startswith(f"{ROOTS[0]}layers."):
        return [root + module.removeprefix(ROOTS[0]) for root in ROOTS]
    return [module]
