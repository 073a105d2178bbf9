"""The docs' definitions of terms and checks, for pages that are read far from the docs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from markupsafe import Markup, escape

from conformance import shipped

_TAGS = {"em": "em", "strong": "b"}
# The terms that the oracle's sentences use. The rest, such as "new", are everyday words too.
IN_SENTENCES: tuple[str, ...] = ("logit error", "logit", "log-sum-exp", "near-tie", "step")
IN_SENTENCES += ("prefill", "decoding", "reference", "control", "trusted answer")
IN_SENTENCES += ("module", "operator", "KL")
_ANY = "|".join(IN_SENTENCES)
_A_TERM = re.compile(rf"""(?<![\w.'"`-])({_ANY})s?(?![\w"`-]|\.\w)""")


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
    found = []
    for section, (word, meaning, *_) in _rows(shipped.GLOSSARY.read_text(encoding="utf-8")):
        links = (str(part.attrs["href"]) for part in word.walk() if part.type == "link")
        manual = next((f"docs/{link.partition('#')[0]}" for link in links), None)
        names = tuple(_inline(word).striptags().split(", "))
        found.append(Term(section, names, _inline(meaning), manual))
    return tuple(found)


@cache
def checks() -> dict[str, Markup]:
    """What must hold for each shipped check to pass: the table at the head of docs/checks.md."""
    head = shipped.CHECKS_MANUAL.read_text(encoding="utf-8").partition("\n## ")[0]
    return {_inline(row[0]).striptags(): _inline(row[1]) for _, row in _rows(head)}


@cache
def defined(name: str) -> Term:
    """Raises KeyError, so that no page can link to a definition that is not there."""
    return {name: term for term in terms() for name in term.names}[name]


def terms_in(text: str) -> Iterator[tuple[str, str | None]]:
    """The text in pieces. The first use of each term is a piece, which comes with its name."""
    seen, end = set(), 0
    for match in _A_TERM.finditer(text):
        if match[1] not in seen:
            yield from ((text[end : match.start()], None), (match[0], match[1]))
            seen.add(match[1])
            end = match.end()
    yield text[end:], None


def _rows(markdown: str) -> Iterator[tuple[str, list[SyntaxTreeNode]]]:
    """The cells of each row of each table, with the heading above that."""
    section = ""
    for node in SyntaxTreeNode(MarkdownIt().enable("table").parse(markdown)).walk():
        if node.type == "heading":
            section = _inline(node).striptags()
        elif node.type == "tr" and node.children[0].type == "td":
            yield section, node.children


def _inline(node: SyntaxTreeNode) -> Markup:
    """A link keeps only its words: the docs are not installed with the package."""
    if node.type == "text":
        return escape(node.content)
    if node.type == "code_inline":
        return Markup("<code>%s</code>") % node.content
    inner = Markup().join(map(_inline, node.children))
    tag = _TAGS.get(node.type)
    return Markup("<{0}>{1}</{0}>").format(tag, inner) if tag else inner
