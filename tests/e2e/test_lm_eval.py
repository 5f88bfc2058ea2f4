import json

import pytest

from testing.served import Served
from tests.e2e.probes import ON_CPU, SMOLLM


@pytest.fixture
def mesh():
    with Served(SMOLLM, *ON_CPU) as mesh:
        yield mesh


@pytest.mark.slow
def test_lm_eval_scores_the_same_through_the_server_as_with_transformers(mesh, tmp_path):
    capitals = {
        "France": "Paris",
        "Peru": "Lima",
        "Australia": "Canberra",
        "Bhutan": "Thimphu",
        "Turkey": "Ankara",
    }
    wrong = ["Sydney", "Istanbul", "Kathmandu"]
    rows = [
        {"q": f"The capital of {land} is", "a": city, "choices": [city, *wrong]}
        for land, city in capitals.items()
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "{{q}}", "doc_to_target": " {{a}}"}
    common["dataset_kwargs"] = {
        "data_files": {"test": str(tmp_path / "rows.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    writing = {"until": ["."], "max_gen_toks": 6, "do_sample": False}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "score": {"output_type": "loglikelihood"},
        "write": {"output_type": "generate_until", "generation_kwargs": writing},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))

    def evaluate(backend, arguments):
        from lm_eval import simple_evaluate
        from lm_eval.tasks import TaskManager

        known = TaskManager(include_path=str(tmp_path), include_defaults=False)
        options = {"batch_size": 4, "device": "cpu", "task_manager": known, "bootstrap_iters": 0}
        results = simple_evaluate(backend, arguments, list(tasks), **options)["results"]
        metrics = {"choose": "acc,none", "score": "perplexity,none", "write": "exact_match,none"}
        return {name: results[name][metric] for name, metric in metrics.items()}

    served = evaluate("local-completions", f"model={SMOLLM},base_url={mesh.url}/v1/completions")
    assert served == pytest.approx(evaluate("hf", f"pretrained={SMOLLM},dtype=float32"), rel=1e-3)
    assert all(served.values())
