"""Runs the examples of the docs against real servers, and what else needs those servers."""

import io
import json
import re
import runpy
import shlex
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import sklearn
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import ModelSettings
from testing.served import Served
from tests.e2e.probes import ON_CPU, SMOLLM, kvbaton

DOCS = Path(__file__).parents[2] / "docs"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = sorted((Path(sklearn.__file__).parent / "datasets" / "images").glob("*.jpg"))


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def examples_by_server():
    servers = {}
    for language, code in blocks("features.md") + blocks("weights.md"):
        if code.startswith("kvbaton serve"):
            _, _, model, *flags = shlex.split(code)
            examples = servers.setdefault(model, (flags, []))[1]
        else:
            examples.append((language, code))
    servers[SMOLLM][1].extend(block for block in blocks("api.md") if block[0] == "python")
    return servers


SERVERS = examples_by_server()


def stand_in(model, checkpoints, folder):
    """Tiny models for those that only name a kind of model, and SmolVLM with one tile for a picture."""
    if model == SMOLVLM:
        copy = shutil.copytree(
            open_checkpoint(ModelSettings(model=model), weights=True).folder, folder / "smolvlm"
        )
        settings = json.loads((copy / "preprocessor_config.json").read_text()) | {
            "size": {"longest_edge": 512}
        }
        (copy / "preprocessor_config.json").write_text(json.dumps(settings))
        return copy
    for name, source in (("poet", "a"), ("step-100", "retrained")):
        shutil.copytree(checkpoints / source, folder / "models" / name)
    return checkpoints / "text" if model in ("Qwen/Qwen3-0.6B", "/models/base") else model


@pytest.fixture(scope="module")
def mesh(request, checkpoints, tmp_path_factory):
    folder, (flags, examples) = tmp_path_factory.mktemp("examples"), SERVERS[request.param]
    (processors,) = (code for _, code in SERVERS[SMOLLM][1] if code.startswith("# processors.py"))
    (folder / "processors.py").write_text(processors)
    (info := folder / "processors-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: processors\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvbaton.logit_processors]\nno_echo = processors:no_echo\n")
    shutil.copy(PHOTOS[0], folder / "photo.jpg")
    flags = [flag.replace("/models", f"{folder}/models") for flag in flags]
    model = stand_in(request.param, checkpoints, folder)
    with Served(
        model, "--served-model-name", request.param, *flags, *ON_CPU, environment={"PYTHONPATH": str(folder)}
    ) as mesh:
        mesh.folder, mesh.examples = folder, [each for each in examples if each[1] != processors]
        yield mesh


@pytest.mark.parametrize("mesh", SERVERS, indirect=True)
def test_the_examples_run(mesh, monkeypatch):
    monkeypatch.chdir(mesh.folder)
    assert mesh.examples
    for language, code in mesh.examples:
        code = code.replace("/models/", f"{mesh.folder}/models/").replace("http://127.0.0.1:8000", mesh.url)
        if language == "python":
            Path("example.py").write_text(code.replace("127.0.0.1:50051", mesh.address))
            with redirect_stdout(io.StringIO()) as output:
                runpy.run_path("example.py")
            assert output.getvalue().strip(), code
        for line in code.splitlines() if language == "sh" else ():
            result = kvbaton(*shlex.split(line)[1:], "--address", mesh.address)
            assert result.returncode == 0 and result.stdout, (line, result.stderr)
    if "base" in mesh.log:  # over UCX, from a pool that has been released and registered again
        before = mesh.workers()["decode-0"].pages_received
        assert mesh.client.generate(list(range(40)), max_tokens=3, ignore_eos=True).weight_version == "4"
        assert mesh.workers()["decode-0"].pages_received == before + 3


@pytest.mark.parametrize("mesh", [SMOLVLM], indirect=True, scope="module")
def test_smolvlm_equals_transformers_on_real_pictures(mesh):
    question = {"type": "text", "text": "What do the two pictures show?"}
    content = [*({"type": "image", "image": path.read_bytes()} for path in PHOTOS), question]
    answer = mesh.client.generate(
        [{"role": "user", "content": content}], max_tokens=12, temperature=0, logprobs=0
    )
    template = json.loads((Path(mesh.model) / "chat_template.json").read_text())["chat_template"]
    parts = Idefics3ImageProcessorPil.from_pretrained(mesh.model), AutoTokenizer.from_pretrained(mesh.model)
    processor = Idefics3Processor(*parts, 64, template)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, question]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(path) for path in PHOTOS], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(mesh.model, dtype=torch.float32)
    expected = model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert list(answer.token_ids) == expected.sequences[0, answer.prompt_tokens :].tolist()
    best = [logits.log_softmax(-1).max().item() for logits in expected.logits]
    assert [entry.token.logprob for entry in answer.logprobs] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("mesh", [SMOLLM], indirect=True, scope="module")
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
