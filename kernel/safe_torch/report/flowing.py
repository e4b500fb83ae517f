"""Our lines of text as HTML that wraps between words at any width. Lab breaks plain text in mid-word."""

import html
import re

from safe_torch.report import text

_COLOURED = re.compile(r"\x1b\[([0-9;]+)m(.*?)\x1b\[0m")
_STYLES = {  # as Lab shows these codes in plain text
    text.BOLD: "font-weight: bold",
    text.RED: "color: #e75c58",
    text.GREEN: "color: #00a250",
    text.GREY: "color: #808080",
}
# <pre>, because Lab would typeset anything else that holds dollar signs.
_LINE = '<pre style="margin: 0; word-break: normal; background: none; font-size: 13px{}">{}</pre>'
_HANGING = "; padding-left: 7ch; text-indent: -7ch"
_LIKE_AN_ERROR = "; background: var(--jp-rendermime-error-background); padding-bottom: 4px"
_BOXED = "; border: 2px solid #e75c58; margin-block: 8px; padding-top: 4px"  # progress bars have an error's colour


def as_html(lines: list[str], is_error: bool = False, is_boxed: bool = False) -> str:
    paragraphs: list[str] = []
    for line in lines:
        if isinstance(line, text.Continuation):
            paragraphs[-1] += f" {line.strip()}"
        else:
            paragraphs.append(line or " ")
    body = "".join(_LINE.format("" if "\n" in each else _HANGING, _with_colours(each)) for each in paragraphs)
    look = (_LIKE_AN_ERROR if is_error else "") + (_BOXED if is_boxed else "")
    return f'<div style="margin: 0 -20px 0 0; padding-left: 8px{look}">{body}</div>'  # Lab pads HTML, and not text


def _with_colours(line: str) -> str:
    def span(match: re.Match[str]) -> str:
        return f'<span style="{_STYLES.get(match[1], "")}">{match[2]}</span>'

    return _COLOURED.sub(span, html.escape(line))
