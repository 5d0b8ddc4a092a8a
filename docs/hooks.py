"""Steps in building the site, which `mkdocs.yml` names."""

import html
import re
from pathlib import Path
from typing import Any

import griffe
from latex2mathml.converter import convert

README = Path(__file__).parent.parent / "README.md"
MATHS = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """The home page is the README."""
    return README.read_text("utf-8").replace("](docs/", "](") if page.is_homepage else markdown


def on_page_content(content: str, **_: Any) -> str:
    """Browsers draw MathML by themselves, so the site needs no script from elsewhere."""

    def mathml(found: re.Match[str]) -> str:
        display = "block" if found[1] == "div" else "inline"
        return convert(html.unescape(found[2]), display=display)

    return MATHS.sub(mathml, content)


class FenceDoctests(griffe.Extension):
    """Shows doctests as code. Markdown would otherwise take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            # Keras writes "Example:", and griffe reads doctests only under "Examples:".
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
