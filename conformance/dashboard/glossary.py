"""The terms of docs/glossary.md, for pages that are read far from the docs."""

import re
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from markupsafe import Markup, escape

from conformance import shipped

_TAGS = {"em": "em", "strong": "b"}


@dataclass(frozen=True)
class Term:
    """A row of the glossary. `names` are the words that it defines."""

    section: str
    names: tuple[str, ...]
    meaning: Markup
    manual: str | None  # the page of the docs that says more

    @property
    def anchor(self) -> str:
        return "term-" + re.sub(r"\W+", "-", self.names[0].lower())


@cache
def terms() -> tuple[Term, ...]:
    text = shipped.GLOSSARY.read_text(encoding="utf-8")
    found, section = [], ""
    for node in SyntaxTreeNode(MarkdownIt().enable("table").parse(text)).walk():
        if node.type == "heading":
            section = _inline(node).striptags()
        elif node.type == "tr" and node.children[0].type == "td":
            word, meaning = node.children
            links = (str(part.attrs["href"]) for part in word.walk() if part.type == "link")
            manual = next((f"docs/{link.partition('#')[0]}" for link in links), None)
            names = tuple(_inline(word).striptags().split(", "))
            found.append(Term(section, names, _inline(meaning), manual))
    return tuple(found)


@cache
def defined(name: str) -> Term:
    """Raises KeyError, so that no page can link to a definition that is not there."""
    return {name: term for term in terms() for name in term.names}[name]


def _inline(node: SyntaxTreeNode) -> Markup:
    """A link keeps only its words: the docs are not installed with the package."""
    if node.type == "text":
        return escape(node.content)
    if node.type == "code_inline":
        return Markup("<code>%s</code>") % node.content
    inner = Markup().join(map(_inline, node.children))
    tag = _TAGS.get(node.type)
    return Markup("<{0}>{1}</{0}>").format(tag, inner) if tag else inner
