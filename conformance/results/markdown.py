"""Put text into Markdown so that none of it becomes markup, a link or a mention."""

import re

from conformance.results.text import one_line, printable


def code(text: str) -> str:
    line = one_line(text)
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line or ' '}`"


def block(text: str, language: str = "text") -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def table(head: list[str], rows: list[list[str]]) -> str:
    """The cells are Markdown already. A bar would end one, even inside a code span."""
    lines = (head, ["---"] * len(head), *rows)
    return "\n".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in lines)


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
