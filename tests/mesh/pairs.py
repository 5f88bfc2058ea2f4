"""Which features work together. `python -m tests.mesh.pairs` asks the start-up check, and writes the manual's table.

A *combination* has a value for some of the axes, and the plain value on the others.
"""

import re
import tempfile
from functools import partial
from itertools import combinations, product
from pathlib import Path

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.worker.startup.inspection import inspect
from tests.tiny_drafts import save_mtp, save_speculator
from tests.tiny_four_bit import save_four_bit
from tests.tiny_fp8 import save_fp8
from tests.tiny_models import save_tiny_model, save_tiny_tokenizer
from tests.tiny_qwen_vl import rewrite_weights, save_tiny_qwen_vl
from tests.worker.models.test_families import DEEPSEEK, GEMMA4_MOE, GLM, INDEXED

PAGE = Path(__file__).parents[2] / "docs/compatibility.md"
_TABLE = re.compile(r"(?m)^\| \| FP8 .*\n(\|.*\n)+")
_HEADED = {"num_nextn_predict_layers": 1, "moe_intermediate_size": 32, "v_head_dim": 16}


def _text(family, config, folder):
    model = save_tiny_model(folder, family, **config)
    save_tiny_tokenizer(folder)
    return model


def _vision(family, folder):
    """Its experts are saved as [outputs, inputs], which is what the quantizers here take."""
    model = save_tiny_qwen_vl(folder, family).model
    weights = model.state_dict()
    rewrite_weights(folder, lambda saved: {name: weights.get(name, each) for name, each in saved.items()})
    return model


# Of each kind: the models that stand for it, and what their checkpoints have.
KINDS = {
    "Dense": [(partial(_vision, "qwen3_vl"), {"Images"})],
    "Experts": [
        (partial(_text, "glm4_moe", GLM | _HEADED), {"MTP"}),
        (partial(_vision, "qwen3_vl_moe"), {"Images"}),
    ],
    "Sliding window": [(partial(_text, "gemma4_text", GEMMA4_MOE | {"moe_intermediate_size": 32}), set())],
    "Recurrent": [(partial(_vision, "qwen3_5_moe"), {"Images", "MTP"})],
    "Latent": [(partial(_text, "deepseek_v3", DEEPSEEK | _HEADED), {"MTP"})],
    "Sparse": [(partial(_text, "deepseek_v32", INDEXED | _HEADED), {"MTP"})],
    "`transformers` class": [(partial(_text, "gpt2", {}), set())],
}
# Each value's flags. The plain value of an axis is None.
AXES = {
    "weights": {"FP8": {}, "4-bit": {}},
    "lora": {"LoRA": {"max_adapters": 1}},
    "speculation": {"N-gram": {"speculate": "ngram"}, "EAGLE-3": {}, "MTP": {"speculate": "mtp"}},
    "grammar": {"Grammar": {}},
    "images": {"Images": {}},
    "ranks": {"TP": {"tp": 2}, "PP": {"pp": 2}, "DP": {"dp": 2}},
    "split": {"Split": {}},
    "kind": {kind: {} for kind in KINDS},
}
AXIS_OF = {value: axis for axis, values in AXES.items() for value in values}
PAIRS = [pair for pair in combinations(AXIS_OF, 2) if AXIS_OF[pair[0]] != AXIS_OF[pair[1]]]
YES, NO, NO_MODEL = "Yes", "**No**", "None"


def saver(combination):
    """Saves the model of the combination's kind that has a tower and a head as needed. None if there is none."""
    (kind,) = combination & KINDS.keys()
    return next((save for save, has in KINDS[kind] if combination & {"Images", "MTP"} <= has), None)


def prepare(root, combination):
    """Write the checkpoints. Returns the worker's flags, and the float model, whose weights are in root/float."""
    save = saver(combination) or saver(combination - {"MTP"})
    model, folder = save(source := root / "float"), root / "model"
    if "MTP" in combination and saver(combination):
        save_mtp(source, model)
    if "FP8" in combination:
        save_fp8(source, folder, "channels", skip="visual")
    elif "4-bit" in combination:
        save_four_bit(source, folder, "w4a16", r"^(?!.*visual).*_proj")
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    flags = {"model": str(folder)}
    if "EAGLE-3" in combination:
        layers = {"model_type": "llama"}
        save_speculator(root / "draft", model.get_decoder(), layers, eagle_aux_hidden_state_layer_ids=[1, 2])
        flags["speculate"] = str(root / "draft")
    for value in combination:
        flags |= AXES[AXIS_OF[value]][value]
    return flags, model


def ask_start_up(root):
    """Each pair's cell. A pair without a kind works if it does with some kind."""
    prepared = {}

    def outcome(combination):
        if "Images" in combination and not saver(combination):
            return NO_MODEL
        stored = frozenset(combination & {*KINDS, "FP8", "4-bit", "EAGLE-3", "MTP", "Images"})
        if stored not in prepared:
            prepared[stored], _ = prepare(root / str(len(prepared)), stored)
        flags = prepared[stored] | {
            key: each for value in combination for key, each in AXES[AXIS_OF[value]][value].items()
        }
        try:
            settings = WorkerSettings(kvstore="unused:1", **flags)
            inspect(settings, open_checkpoint(settings, weights=True), None)
        except StartupError:
            return NO
        return YES

    def cell(pair):
        if pair[1] in KINDS:
            return outcome(set(pair))
        return YES if any(outcome({*pair, kind}) == YES for kind in KINDS) else NO

    return {pair: cell(pair) for pair in PAIRS}


def documented():
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in _TABLE.search(PAGE.read_text())[0].splitlines()
    )
    return {
        (column, row[0]): cell
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
        if cell
    }


def covering(cells):
    """Few combinations that together have every pair that works. Those with one rank have all that they can."""
    left = {frozenset(pair) for pair, cell in cells.items() if cell == YES}
    works, chosen = set(left), []
    values = ([None] * (axis != "kind") + list(each) for axis, each in AXES.items())
    possible = {}
    for row in product(*values):
        present = tuple(filter(None, row))
        pairs = {frozenset(pair) for pair in combinations(present, 2)}
        # Only a prefill worker has pipeline stages.
        if pairs <= works and saver(set(present)) and ("Split" in present or "PP" not in present):
            possible[present] = pairs
    for rows in ([row for row in possible if not AXES["ranks"].keys() & row], possible):
        while left & possible[best := max(rows, key=lambda row: len(left & possible[row]))]:
            left -= possible[best]
            chosen.append(best)
    assert not left, f"no model can have these pairs: {left}"
    return chosen


def _table(cells):
    columns = [value for value in AXIS_OF if value not in KINDS]
    rows = [[row, *(cells.get((column, row), "") for column in columns)] for row in AXIS_OF]
    lines = [["", *columns], *(row for row in rows if any(row[1:]))]
    header, *body = ("|" + "".join(f" {cell} |" if cell else " |" for cell in line) + "\n" for line in lines)
    return header + "|---" * (1 + len(columns)) + "|\n" + "".join(body)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        PAGE.write_text(_TABLE.sub(_table(ask_start_up(Path(temporary))), PAGE.read_text()))
