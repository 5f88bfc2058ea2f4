"""Tiny checkpoints and inputs that between them use every feature of a request."""

import io
import random

from PIL import Image

from tests.tiny_models import save_tiny_model, save_tiny_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}\n{% endfor %}assistant: {# <think> #}"
)
WORDS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 20}
SCHEMA = {
    "type": "object",
    "properties": {"words": WORDS},
    "required": ["words"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]
# A random model would pad JSON to several times its length. These are the tiny tokenizer's ids for whitespace.
LESS_WHITESPACE = dict.fromkeys((200, 201, 204, 223), -3)


def save_talker(folder, seed=0):
    model = save_tiny_model(folder, "qwen3", seed=seed, max_position_embeddings=2048)
    save_tiny_tokenizer(folder, chat_template=TEMPLATE)
    return model


def picture(seed, size=(70, 40)):
    file = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])).save(file, "PNG")
    return file.getvalue()


def install_processors(folder):
    """Make `folder` a place from which the processors below are installed."""
    (info := folder / "processors-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: processors\nVersion: 1\n")
    entries = "".join(f"{name} = {__name__}:{name}\n" for name in ("no_echo", "explode"))
    (info / "entry_points.txt").write_text(f"[kvbaton.logit_processors]\n{entries}")


def no_echo(window):
    def process(prompt, output, logits):
        logits[(prompt + output)[-window:]] = -float("inf")

    return process


def explode(after):
    def process(prompt, output, logits):
        if len(output) >= after:
            raise ValueError("it went off")

    return process
