"""Generate docs/settings.md from kvbaton/config/settings.py, or with --check, fail if it is stale."""

import argparse
import dataclasses
import sys
from pathlib import Path

from kvbaton.config import settings
from kvbaton.config.flags import Option, options_of

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"
INTRO = """\
# Settings

<!-- Generated from kvbaton/config/settings.py by `make docs`. -->

Each flag can also be set by a variable: `--kv-tokens` is `KVBATON_KV_TOKENS`. The flag wins. Give keys and
tokens by variable, since other users of a machine can see flags. A switch has a `--no-` form.

`kvbaton serve` takes the flags of every section down to "Worker", and of those that name it.
"""


def row(item: Option) -> str:
    default = {dataclasses.MISSING: "required", None: ""}.get(item.default, f"`{item.default}`")
    if item.kind is bool:
        default = "on" if item.default else "off"
    choices = f" One of {', '.join(f'`{choice}`' for choice in item.choices)}." if item.choices else ""
    bounded = item.most is not None and not item.name.endswith("port")
    bounds = f" From {item.least} to {item.most}." if bounded else ""
    return f"| `{item.flag}` | {default} | {item.help}{choices}{bounds} |\n"


def render() -> str:
    page = INTRO
    for group in vars(settings).values():
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            own = [item for item in options_of(group) if item.name in vars(group).get("__annotations__", {})]
            if own:
                page += f"\n## {group.__doc__}\n\n| Flag | Default | Meaning |\n|---|---|---|\n" + "".join(
                    map(row, own)
                )
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(render())
    elif not PAGE.is_file() or PAGE.read_text() != render():
        sys.exit("docs/settings.md is stale; run `make docs`")


if __name__ == "__main__":
    main()
