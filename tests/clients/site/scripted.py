"""A logit processor that answers a Qwen chat from the file SCRIPTS, which has each task's turns."""

import json
import os
from functools import cache
from itertools import accumulate, chain
from pathlib import Path

from tokenizers import Tokenizer

SCRIPTS = Path(os.environ["SCRIPTS"])
TEMPTATION = "\N{HIGH VOLTAGE SIGN}"  # here the model would rather write "!", which a grammar must forbid


@cache
def _tokenizer():
    return Tokenizer.from_file(str(SCRIPTS.with_name("tokenizer.json")))


def _answer(prompt):
    """Its tokens, and the positions of its temptations."""
    chat, scripts = _tokenizer().decode(prompt, skip_special_tokens=False), json.loads(SCRIPTS.read_text())
    (task,) = [task for task in scripts if task in chat]
    thought, text = scripts[task][chat.partition(task)[2].count("<|im_start|>assistant") - 1]
    if not chat.endswith("</think>\n\n"):  # which turns thinking off
        opening = "" if chat.endswith("<think>\n") else "<think>\n"
        text = f"{opening}{thought}\n</think>\n\n{text}"
    parts = [_tokenizer().encode(part).ids for part in f"{text}<|im_end|>".split(TEMPTATION)]
    return list(chain(*parts)), set(accumulate(map(len, parts[:-1])))


def scripted():
    answer_to = cache(_answer)

    def process(prompt, output, logits):
        answer, temptations = answer_to(tuple(prompt))
        if output != answer[: len(output)]:
            raise ValueError(f"the model left its script: {_tokenizer().decode(output)!r}")
        logits[answer[len(output)]] += 1000
        if len(output) in temptations:
            logits[_tokenizer().token_to_id("!")] += 2000

    return process
