"""Copies the examples' code and output into the pages, so that they show in the repository too.

A fenced block after `<!-- FILE -->` or `<!-- FILE:SECTION -->` is replaced by that text.
"""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(<!-- ([\w/.]+)(?::(\w+))? -->\n```\w+\n).*?^```$", re.MULTILINE | re.DOTALL)


def filled(page: str) -> str:
    def block(found: re.Match[str]) -> str:
        text = (ROOT / found[2]).read_text("utf-8")
        if found[3]:
            text = text.split(f"# [start:{found[3]}]\n")[1].split(f"# [end:{found[3]}]")[0]
        return f"{found[1]}{textwrap.dedent(text).strip()}\n```"

    return BLOCK.sub(block, page)


if __name__ == "__main__":
    for path in (ROOT / "docs").rglob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
