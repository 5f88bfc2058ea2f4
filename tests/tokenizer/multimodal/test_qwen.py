import json

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.errors import RequestError, StartupError
from kvbaton.tokenizer.multimodal.processor import MultimodalProcessor
from kvbaton.tokenizer.multimodal.qwen import QwenProcessor
from tests.tokenizer.multimodal.test_images import asking, noise, prepare, saved
from tests.tokenizer.scripted import checkpoint, settings_with

SIZE = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
TEXT = {"hidden_size": 64, "max_position_embeddings": 4096}


@pytest.fixture
def opened(tmp_path):
    def open_(images=SIZE, config=None, **settings):
        config = config or {"model_type": "qwen3_vl", "text_config": TEXT}
        (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": {"patch_size": 16}}))
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"patch_size": 16} | images))
        return open_checkpoint(settings_with(model=str(tmp_path), **settings), weights=False)

    return open_


@pytest.mark.parametrize(
    "bounds",
    [
        SIZE,
        {"min_pixels": 3136, "max_pixels": 12845056},
        SIZE | {"max_pixels": 100_000},
        {"min_pixels": 50_000, "max_pixels": 50_000},
        {"size": {"min_pixels": 1, "max_pixels": 2000}, "min_pixels": 1, "max_pixels": 2000},
    ],
)
def test_sizes_are_those_of_transformers_and_within_what_workers_reserve(opened, bounds):
    model = opened(bounds)
    ours = QwenProcessor(model.vision, model.folder)
    theirs = Qwen2VLImageProcessorPil.from_dict(
        json.loads(json.dumps({"patch_size": 16, "size": {}} | bounds))
    )
    sizes = np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2))).astype(int).tolist()
    for width, height in [(4032, 3024), (3840, 2160), (8000, 8000), (200, 1), (65400, 327), *sizes]:
        if max(width, height) <= 200 * min(width, height):
            plan = ours.plan((width, height), {}, low_detail=False)
            assert 4 * plan.tokens == theirs.get_number_of_image_patches(height, width)


async def test_pixels_are_those_of_transformers_and_low_detail_is_a_small_copy(opened):
    images, request = MultimodalProcessor(settings_with(), opened()), asking(*[saved(noise(1030, 700))] * 2)
    request.prompt.messages[1]["content"][1]["detail"] = "low"
    for picture, most in zip(await prepare(images, request=request), (512 * 512, 2**24), strict=True):
        theirs = Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 65536, "longest_edge": most})
        expected = theirs([noise(1030, 700)], do_rescale=False, do_normalize=False)["pixel_values"]
        (found,) = picture.tiles
        pixels = np.frombuffer(found.data, np.uint8).reshape(*found.size, 3).transpose(2, 0, 1)
        assert np.array_equal(theirs.patchify(pixels, 16, 2, 2)[0], expected)


async def test_the_servers_bounds_are_the_default_and_the_limit(opened):
    model = opened(mm_processor_kwargs='{"max_pixels": 409600}')
    images, request = MultimodalProcessor(settings_with(), model), asking(saved(noise(1000, 1000)))
    assert (await prepare(images, request=request))[0].tiles[0].length == model.vision.most_tokens == 400
    request.options.mm_processor_kwargs = {"size": {"longest_edge": 10**6}}
    with pytest.raises(RequestError, match=r"would take 961 tokens .* the limit is 400"):
        await prepare(images, request=request)
    with pytest.raises(RequestError, match="applies only to a model that takes images"):
        await prepare(MultimodalProcessor(settings_with(), checkpoint()), request=request)
    with pytest.raises(StartupError, match="--mm-processor-kwargs has 'fps'"):
        opened(mm_processor_kwargs='{"fps": 1}')


def test_a_flat_config_takes_flat_overrides(opened):
    flat = TEXT | {"model_type": "qwen2_5_vl", "rope_theta": 1e6}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
    assert opened(config=flat).vision.mrope == ((2, 3, 3), False)
    yarn = {"type": "yarn", "factor": 4, "mrope_section": [4, 2, 2]}
    model = opened(config=flat, config_override=json.dumps({"rope_scaling": yarn}))
    assert (model.context_length, model.vision.mrope.sections) == (4 * 4096, (4, 2, 2))
    assert model.text_config["rope_parameters"]["rope_theta"] == 1e6
