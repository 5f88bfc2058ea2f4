import asyncio
import base64
import dataclasses
import functools
import io
import json
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image, ImageOps

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.checkpoint.vision import image_settings
from kvbaton.errors import RequestError, StartupError
from kvbaton.tokenizer.multimodal import decoding
from kvbaton.tokenizer.multimodal import fetch as image_fetch
from kvbaton.tokenizer.multimodal.processor import MultimodalProcessor
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from tests.tokenizer.scripted import checkpoint, settings_with

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 16
WHITE, RED, BLUE = (255, 255, 255), (255, 0, 0), (0, 0, 255)


@functools.cache
def vlm():
    return open_checkpoint(settings_with(model=SMOL_VLM), weights=False)


@functools.cache
def processor():
    from transformers import AutoTokenizer, Idefics3Processor

    folder = vlm().folder
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    return Idefics3Processor(reference(), AutoTokenizer.from_pretrained(folder), 64, template)


def reference(**changes):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    return Idefics3ImageProcessorPil.from_dict(image_settings(vlm().folder) | changes)


@pytest.fixture
def small(tmp_path):
    """Makes a `MultimodalProcessor` with tiny tiles, which by default leaves a picture of one tile's size as it is."""

    def make(config=None, **settings):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config or {"do_resize": False}))
        vision = dataclasses.replace(vlm().vision, tile_side=SIDE, tile_tokens=2)
        return MultimodalProcessor(
            settings_with(**{"image_cache_mib": 0} | settings),
            dataclasses.replace(vlm(), folder=tmp_path, vision=vision),
        )

    return make


def noise(width=SIDE, height=SIDE, channels=3):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, channels), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def gif(extensions, frame_side=1):
    """A screen of one pixel, with two colours. The frame may claim to be larger."""
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0) + bytes(RED + BLUE)
    return (
        screen + extensions + b"," + struct.pack("<4HB", 0, 0, frame_side, frame_side, 0) + b"\2\2\x44\1\0;"
    )


def asking(*sources, text="What is it?"):
    content = [{"type": "text", "text": text}, *({"type": "image", "image": each} for each in sources)]
    return Request(
        Chat([{"role": "system", "content": "Hi"}, {"role": "user", "content": content}]), Options()
    )


async def prepare(images, *sources, request=None):
    """Each image's placeholder and inputs."""
    request, pictures = request or asking(*sources), []
    opened = await images.open(request.prompt, request, lambda size: None)
    tokens = [images._token for each in opened for _ in each.lengths]
    images.expand(tokens, opened, request)
    inputs = iter(await images.load(opened))
    for each in opened:
        pictures.append(SimpleNamespace(text=each.text, tiles=[next(inputs) for _ in each.starts]))
        assert each.bulk_bytes == sum(len(tile.data) for tile in pictures[-1].tiles)
    return pictures


async def pixels(images, source):
    (picture,) = await prepare(images, source)
    return np.frombuffer(picture.tiles[-1].data, np.uint8).reshape(SIDE, SIDE, 3)


async def refusal(images, *sources):
    with pytest.raises(RequestError) as caught:
        await prepare(images, *sources)
    assert caught.value.field == f"messages[1].content[{len(sources)}]"
    return caught.value.message


@pytest.mark.parametrize("sizes", [[(640, 480)], [(333, 1000), (3001, 41)], [(2100, 2100)], [(1, 1)]])
async def test_tokens_and_pixels_are_those_of_transformers(sizes):
    originals, images = [noise(*size) for size in sizes], MultimodalProcessor(settings_with(), vlm())
    request = asking(*map(saved, originals))
    pictures = await images.open(request.prompt, request, int)
    rendered = processor().tokenizer.apply_chat_template(
        request.prompt.messages, chat_template=processor().chat_template, tokenize=False
    )
    tokens = processor().tokenizer.encode(images.with_placeholders(rendered, pictures, request))
    prompt = images.expand(tokens, pictures, request)
    expected = processor()(text=rendered, images=[originals], do_rescale=False, do_normalize=False)
    assert prompt == expected["input_ids"][0]
    mm_inputs = await images.load(pictures)
    for mm_input, tile in zip(mm_inputs, expected["pixel_values"][0], strict=True):
        assert mm_input.data == np.asarray(tile).transpose(1, 2, 0).astype(np.uint8).tobytes()
    covered = [at for mm_input in mm_inputs for at in range(mm_input.start, mm_input.start + mm_input.length)]
    assert covered == [at for at, token in enumerate(prompt) if token == processor().image_token_id]


@pytest.mark.parametrize(
    "config",
    [
        {"size": {"longest_edge": 65}},
        {"size": {"longest_edge": 16}, "resample": 2},
        {"size": {"longest_edge": 64}, "do_image_splitting": False},
        {"size": {"width": 40, "height": 20}},
        {"do_resize": False},
    ],
)
async def test_the_processor_config_is_followed(small, config):
    images, theirs = small(config), reference(**config, max_image_size={"longest_edge": SIDE})
    for size in [(9, 9), (4, 300), (300, 4), *np.random.default_rng(0).integers(4, 90, (25, 2))]:
        (picture,) = await prepare(images, saved(noise(*size)))
        expected = theirs([noise(*size)], do_rescale=False, do_normalize=False, return_row_col_info=True)
        tiles = np.asarray(expected["pixel_values"][0]).transpose(0, 2, 3, 1).astype(np.uint8)
        assert [tile.data for tile in picture.tiles] == [tile.tobytes() for tile in tiles]
        assert picture.text == processor().replace_image_token(expected, 0).replace("<image>" * 64, "<image>")


def flat(mode, colour):
    return Image.new(mode, (SIDE, SIDE), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(flat("RGBA", (9, 9, 9, 0))), WHITE),
        (saved(flat("RGBA", (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (saved(flat("LA", (0, 51))), (204,) * 3),
        (saved(flat("RGB", RED), transparency=RED), WHITE),
        (saved(flat("P", RED)), RED),
        (saved(flat("P", RED), transparency=0), WHITE),
        (saved(flat("1", 1)), WHITE),
        (saved(flat("L", 100), "JPEG", progressive=True), (100,) * 3),
        (saved(flat("I;16", 100 * 257)), (100,) * 3),
        (saved(flat("I;16", 1000), transparency=1000), WHITE),
        (saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (saved(flat("RGB", RED), "MPO", save_all=True, append_images=[flat("RGB", BLUE)]), RED),
        (
            saved(flat("RGB", RED), "WEBP", save_all=True, append_images=[flat("RGB", BLUE)], lossless=True),
            RED,
        ),
        (saved(flat("RGB", RED), exif=b"Exif\0\0not a TIFF header"), RED),
        (saved(flat("RGB", RED), "GIF", save_all=True, append_images=[flat("RGB", BLUE)], loop=0), RED),
        (saved(flat("P", RED), "GIF", transparency=0, disposal=2, comment=b"a" * 1000), WHITE),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
async def test_pictures_as_cameras_and_editors_save_them(small, data, colour):
    assert np.abs(await pixels(small(), data) - np.array(colour)).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
async def test_the_rotation_tag_is_applied(small, kind):
    seen = set()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise(), kind, exif=exif)
        upright = (await pixels(small(), data)).tobytes()
        assert upright == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
        seen.add(upright)
    assert len(seen) == 8


async def test_opening_a_gif_allocates_nothing_for_its_frame(small, monkeypatch):
    data, filled, fill = gif(b"!\xf9\4\x08\0\0\0\0", frame_side=400), [], Image.core.fill
    monkeypatch.setattr(Image.core, "fill", lambda *given: filled.append(given[1]) or fill(*given))
    assert "the limit is 100000" in await refusal(small(max_image_pixels=100_000), data)
    assert filled == []
    Image.open(io.BytesIO(data))  # as Pillow would, had it been given the whole file
    assert filled == [(400, 400)]


async def test_low_detail_is_the_one_tile_that_transformers_makes_without_splitting(small):
    config, request = {"size": {"longest_edge": 64}}, asking(*[saved(noise(50, 30))] * 2)
    request.prompt.messages[1]["content"][1]["detail"] = "low"
    low, high = await prepare(small(config), request=request)
    theirs = reference(**config, do_image_splitting=False, max_image_size={"longest_edge": SIDE})
    (tile,) = theirs([noise(50, 30)], do_rescale=False, do_normalize=False)["pixel_values"][0]
    assert [each.data for each in low.tiles] == [
        np.asarray(tile).transpose(1, 2, 0).astype(np.uint8).tobytes()
    ]
    assert low.text.count("<image>") == 1 and len(high.tiles) > 1


async def test_data_urls(small):
    data = saved(noise())
    for digits in (base64.b64encode(data), base64.encodebytes(data).rstrip(b"=\n").replace(b"+", b"%2B")):
        assert (
            await pixels(small(), "data:image/png;base64," + digits.decode())
        ).tobytes() == noise().tobytes()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (saved(noise(), "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (saved(noise(400, 400), "GIF")[:900], "400 by 400 pixels; the limit is 100000"),
        (gif(b"", frame_side=400), "400 by 400 pixels; the limit is 100000"),
        (gif(b"")[:19], "a GIF without a frame"),
        (saved(noise(), "GIF")[:-100], "damaged"),
        (gif(b"!\xfe" + b"\1a" * 2**16 + b"\0"), "too much before its first frame"),
        (saved(noise())[:200], "damaged"),
        (saved(noise(400, 400))[:200], "400 by 400 pixels; the limit is 100000"),
        (saved(Image.new("1", (70000, 1))), "the limit for a side is 65535"),
        ("data:image/png,abc", "base64"),
        ("data:image/png;base64,ü!", "base64 is not valid"),
        ("cat.png", "not a data:, http: or https: URL"),
        ("http://[", "not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_image_is_named(small, source, words):
    assert words in await refusal(small(max_image_pixels=100_000), saved(noise()), source)


async def test_a_text_model_and_the_count_of_images(small):
    images, data = MultimodalProcessor(settings_with(), checkpoint()), saved(noise())
    assert await prepare(images) == []
    assert images.with_placeholders("<image>", [], asking()) == "<image>"
    assert "takes only text" in await refusal(images, data)
    assert len(await prepare(small(max_images=2), data, data)) == 2
    assert "the limit is 2" in await refusal(small(max_images=2), data, data, data)


async def test_errors_count_from_the_messages_of_the_request(small):
    good, bad = asking(saved(noise())), asking(b"")
    for before, request, field in ((good, bad, "messages[1].content[1]"), (bad, good, "session_id")):
        with pytest.raises(RequestError) as caught:
            await small().open(Chat(before.prompt.messages + request.prompt.messages), request, int)
        assert caught.value.field == field


async def test_places_and_images_must_agree(small):
    images, request, token = small(), asking(saved(noise())), vlm().vision.image_token
    pictures = await images.open(request.prompt, request, int)
    for rendered, given, words in (
        ("<image>", [], "for 1"),
        ("<image>" * 2, pictures, "for 2"),
        ("", pictures, "for 0"),
    ):
        with pytest.raises(RequestError, match=words):
            images.with_placeholders(rendered, given, request)
    for prompt in ([5], [token, 5, token]):
        with pytest.raises(RequestError, match="image tokens"):
            images.expand(prompt, pictures, request)


async def test_decoding_is_bounded_in_threads_and_time(small, monkeypatch):
    go_on, started, decode = threading.Event(), [], decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda *given: started.append(1) or (go_on.wait(10) and decode(*given))
    )
    images, data = small(image_threads=2, image_timeout=0.3), saved(noise())
    with pytest.raises(RequestError, match=r"content\[1\] was not decoded within the limit of 0.3 s"):
        await prepare(images, *[data] * 5)
    await asyncio.sleep(0.01)
    go_on.set()
    await prepare(images, data)
    assert len(started) == 3


@pytest.fixture
async def hosts():
    """Two servers, and the paths that the second was asked for."""
    asked = []

    async def answer(request):
        if request.url.port == other.port:
            asked.append(request.path)
        if request.path == "/endless":
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await response.write(bytes(1000))
                await asyncio.sleep(0.001)
        if request.path == "/silent":
            await asyncio.sleep(10)
        if request.path in ("/go", "/loop"):
            return web.Response(status=302, headers={"Location": request.query.get("to", "/loop")})
        return web.Response(body=saved(noise()), status=200 if request.path == "/a.png" else 404)

    async with RawTestServer(answer) as allowed, RawTestServer(answer) as other:
        yield f"127.0.0.1:{allowed.port}", f"127.0.0.1:{other.port}", asked


async def test_only_allowed_hosts_are_asked(small, hosts, monkeypatch, tmp_path):
    allowed, other, asked = hosts
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"http://{other}")
    images = small(image_hosts=f" {allowed}, 127.0.0.1")
    for path in ("a.png", "go?to=/a.png"):
        assert (await pixels(images, f"http://{allowed}/{path}")).tobytes() == noise().tobytes()
    for url in (
        f"http://{other}/a.png",
        f"http://{allowed}@{other}/",
        f"http://{allowed}/go?to=//{other}/a.png",
    ):
        assert f"'{other}', which is not among the --image-hosts" in await refusal(images, url)
    assert "--image-hosts" in await refusal(small(), f"http://{other}/a.png")
    (file := tmp_path / "a.png").write_bytes(saved(noise()))
    for url in (file.as_uri(), f"http://{allowed}/go?to={file.as_uri()}"):
        assert "URL" in await refusal(images, url)
    assert not asked


async def test_a_fetch_that_goes_wrong(small, hosts, monkeypatch):
    monkeypatch.setattr(image_fetch, "FETCHED_BYTES", 5000)
    images, host = small(image_hosts=hosts[0], image_timeout=0.5), hosts[0]
    for url, words in (
        (f"http://{host}/gone?key=secret", "status 404"),
        (f"https://{host}/a.png?key=secret", "could not be fetched"),
        (f"http://{host}/loop", "the limit is 5"),
        (f"http://{host}/endless", "limit of 5000"),
        (f"http://{host}/silent", "0.5 s"),
    ):
        message = await refusal(images, url)
        assert words in message and "secret" not in message


def test_bad_settings_end_start_up(small):
    for hosts in ("https://example.com", "*.example.com", "example.com:http"):
        with pytest.raises(StartupError, match="--image-hosts"):
            small(image_hosts=hosts)
    with pytest.raises(StartupError, match="size"):
        small({"size": {"shortest_edge": 3}})
