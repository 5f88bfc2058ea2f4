"""SmolVLM through real processes, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import ModelSettings
from tests.e2e.examples import PHOTOS, SMOLVLM, run, serving
from tests.e2e.test_docs import SERVERS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mesh(checkpoints, tmp_path_factory):
    """With one tile for a picture, which keeps it quick."""
    folder = tmp_path_factory.mktemp("smolvlm")
    copy = shutil.copytree(
        open_checkpoint(ModelSettings(model=SMOLVLM), weights=True).folder, folder / "smolvlm"
    )
    settings = copy / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": {"longest_edge": 512}}))
    with serving(SMOLVLM, copy, *SERVERS[SMOLVLM], checkpoints, folder) as mesh:
        mesh.folder = folder
        yield mesh


def test_the_example_of_the_docs_runs(mesh):
    run(SERVERS[SMOLVLM][1], mesh, mesh.folder)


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
