"""Measure the gain and the cost of speculative decoding separately: acceptance on a real model, and step time.

python -m benchmarks.speculation MODEL DRAFT    # or ngram; other flags are passed to `kvbaton serve`
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from testing.served import Served, metrics

from .shapes import write_draft

# None has a template or a topic of scripts/draft/prompts.py.
QUESTIONS = """\
My car makes a clicking noise when I turn the key. What could be wrong?
Plan a three-day trip to Lisbon on a small budget.
Rewrite this so that it sounds more polite: send me the report by Friday.
Is a tomato a fruit or a vegetable?
I feel nervous before exams. Any advice?
Invent a name and a slogan for a bakery.
What happens when iron rusts?
Show me a SQL query that counts the orders of each customer.
Who was Marie Curie?
A train covers 120 km in two hours. How fast is it going?
Recommend a few novels for a long winter.
Compose a thank-you note for a neighbour who watered my plants.
How do I get a red stain out of a white shirt?
Should cities ban cars from their centres? Argue both sides.
What does a lighthouse keeper do all day?
Turn these notes into a paragraph: meeting moved, room 4, bring laptops.""".splitlines()
_COUNTERS = "kvbaton_speculation_turns_total", "kvbaton_guessed_tokens_total", "kvbaton_accepted_tokens_total"
_ALWAYS = "--no-speculate-backoff"


def counts(mesh: Served) -> list[float]:
    """The decode steps summed over sequences, the draft tokens, and the accepted draft tokens."""
    found = [metrics(worker.metrics_address) for worker in mesh.workers().values()]
    return [sum(each.get(name, 0) for each in found) for name in _COUNTERS]


def converse(mesh: Served, length: int, **sampling: Any) -> tuple[list[list[int]], dict[str, float]]:
    """One question at a time."""
    before, answers, seconds = counts(mesh), [], 0.0
    for question in QUESTIONS:
        deltas = mesh.client.stream([{"role": "user", "content": question}], max_tokens=length, **sampling)
        first, began = next(deltas), time.perf_counter()
        answers.append([*first.token_ids, *(token for delta in deltas for token in delta.token_ids)])
        seconds += time.perf_counter() - began
    steps, drafted, accepted = (now - then for now, then in zip(counts(mesh), before, strict=True))
    figures = {"token_ms": 1000 * seconds / sum(len(each) - 1 for each in answers)}
    if steps:
        figures |= {
            "steps": steps,
            "guesses": drafted,
            "right": accepted,
            "tokens_a_step": 1 + accepted / steps,
        }
    return answers, figures


def step_cost(serve: Callable[..., Served], prompt: int, output: int) -> dict[str, Any]:
    """For `benchmarks.serving`, with random weights: the step time of one request, whatever is accepted."""

    def step_ms(*flags: object) -> float:
        with serve("--prefill", 1, "--decode", 1, *flags) as mesh:
            if not flags:
                write_draft(Path(folder), Path(mesh.model))
            deltas = mesh.client.stream(
                list(range(prompt)), max_tokens=output, temperature=0, ignore_eos=True
            )
            times = [time.perf_counter() for _ in deltas]
            return 1000 * (times[-1] - times[1]) / ((counts(mesh)[0] or output - 1) - 1)

    with tempfile.TemporaryDirectory() as folder:
        figures = {"plain_ms": step_ms()}
        for drafts in (3, 4):
            figures[f"{drafts}_guesses_ms"] = step_ms(
                "--speculate", folder, "--speculate-tokens", drafts, _ALWAYS
            )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--length", type=int, default=128, help="most tokens of an answer")
    args, flags = parser.parse_known_args()
    colocated, speculating = ("--unified", 1), ("--speculate", args.draft)
    expected: dict[str, list[list[int]]] = {}
    layouts = {
        "plain": colocated,
        "unified": (*colocated, *speculating, _ALWAYS),
        "split": (*speculating, _ALWAYS),
    }
    samplings: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "sampled": {"temperature": 0.7, "seed": 1},
    }
    for name, layout in layouts.items():
        with Served(args.model, *layout, *flags) as mesh:
            for kind, sampling in samplings.items():
                answers, figures = converse(mesh, args.length, **sampling)
                figures["changed"] = sum(
                    a != b for a, b in zip(answers, expected.setdefault(kind, answers), strict=True)
                )
                print(name, kind, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
