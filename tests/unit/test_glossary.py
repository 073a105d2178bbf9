"""The site's definitions are read from the docs."""

import re

import pytest

from conformance import shipped
from conformance.catalogue import CHECKS
from conformance.dashboard import glossary


def test_every_row_of_the_docs_is_a_term_with_names_of_its_own():
    rows = re.findall(r"^\| (?!word \|)", shipped.GLOSSARY.read_text(encoding="utf-8"), re.M)
    names = [name for term in glossary.terms() for name in term.names]
    assert len({term.anchor for term in glossary.terms()}) == len(rows)
    assert len(set(names)) == len(names)
    assert "<code>logits</code>" in glossary.defined("evidence").meaning
    with pytest.raises(KeyError):
        glossary.defined("no such word")


def test_every_check_says_what_it_asks():
    assert set(glossary.checks()) == set(CHECKS)


def test_a_sentence_links_each_term_once_and_no_name_or_quotation():
    sentence = (
        "On prompt 'step', model.module.0 and `control` have a logit error. Steps: 2 steps, 1 step"
    )
    pieces = list(glossary.terms_in(sentence))
    assert "".join(piece for piece, _ in pieces) == sentence
    assert [piece for piece in pieces if piece[1]] == [("logit error",) * 2, ("steps", "step")]
    assert all(map(glossary.defined, glossary.IN_SENTENCES))
