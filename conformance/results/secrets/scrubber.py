"""Keep secrets out of the text that we write. `harmless.py` says which settings are secret."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from conformance.results.secrets.harmless import (
    HIDDEN,
    SWITCHES,
    VARIABLE,
    Place,
    hidden_in,
    is_secret_name,
    looks_random,
    published,
)

HUB_TOKEN = r"(?:hf|api_org)_[A-Za-z0-9]{20,}"
ONLY_A_VARIABLE = re.compile(r"\$\{\w+\}")
_SHORTEST = 4  # a shorter value would blank out ordinary words and numbers
_SHORTEST_UNNAMED = 7  # where no name says that it is a secret; A100 and gfx90a are shorter
_WORD = r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,15})"
# A word, or a name in code such as layers.1.down_proj or aten::mm.
_ORDINARY = re.compile(rf"{_WORD}(?:(?:_|::|\.(?:\d{{1,3}}\.)?){_WORD})*")
_PIECE = re.compile(r"""[^\s,;&?#=:@"'{}\[\]()]+""")
_PARAMETER = re.compile(r"""(?P<before>[?&](?P<name>[\w.-]{1,64})=)(?P<value>[^\s&#"'<>)\\]+)""")
_AUTHORIZATION = re.compile(r"\b(?P<before>(?:Bearer|Basic) +)(?P<value>[\w.~+/-]{8,}=*)")
_END_OF_A_KEY = re.compile(r"(?<=api_keys: )\*{4}\S+")  # as llama-server logs it
# No part runs past the start of the next URL, which keeps the search linear.
_URL_PASSWORD = re.compile(
    r"""(?P<before> (?: :// | https?:/ )  # one slash, once a URL has been taken for a path
            (?: [^\s/:\[]* : (?! \d+ [/"'] ) | (?= [\w.~%-]{20,} @ ) ) )  # a name, or a token alone
        (?P<password> [^\s/]+ | (?: (?! :/ ) [^\s@] )+ )  # people leave @ and / unescaped
        (?= @ (?! sha256: ) )""",
    re.VERBOSE,
)
_MOST_PASSWORDS = 16  # that one text may add to those known; each costs a pass over it


def url_passwords(value: Any, name: str = "") -> Iterator[str]:
    """The passwords in URLs at any depth, both percent-encoded and decoded."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from url_passwords(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from url_passwords(item, name)
    elif isinstance(value, str) and "@" in value:
        lacks_scheme = "proxy" in name.lower() and "://" not in value
        for match in _URL_PASSWORD.finditer(f"://{value}" if lacks_scheme else value):
            if not ONLY_A_VARIABLE.fullmatch(password := match["password"]):
                meant = unquote(password)
                yield from (password, meant, quote(meant, safe="", errors="replace"))


def without_url_passwords(text: str) -> str:
    def hidden(match: re.Match[str]) -> str:
        tells_nothing = ONLY_A_VARIABLE.fullmatch(match["password"])
        return match[0] if tells_nothing else match["before"] + HIDDEN

    return _URL_PASSWORD.sub(hidden, text) if "@" in text else text


def without_passwords(text: str) -> str:
    """Hides what its place gives away: a URL's password, a query's token, a bearer token."""

    def parameter(match: re.Match[str]) -> str:
        is_secret = is_secret_name(match["name"]) or looks_random(match["value"])
        tells_nothing = ONLY_A_VARIABLE.fullmatch(match["value"])
        return match["before"] + HIDDEN if is_secret and not tells_nothing else match[0]

    def authorization(match: re.Match[str]) -> str:
        is_a_word = _ORDINARY.fullmatch(match["value"].rstrip("."))
        return match[0] if is_a_word else match["before"] + HIDDEN

    text = _PARAMETER.sub(parameter, without_url_passwords(_END_OF_A_KEY.sub(HIDDEN, text)))
    return _AUTHORIZATION.sub(authorization, text)


def without_query(source: str) -> str:
    """A model's source as it is published. One that is a URL may be signed."""
    address, mark, _ = without_passwords(source).partition("?")
    return address + mark + HIDDEN if mark and ":/" in address else without_passwords(source)


def query_secrets(source: str) -> list[str]:
    """All that `without_query` hides of a URL's query."""
    address, _, query = source.partition("?")
    if ":/" not in address or query in ("", HIDDEN):
        return []
    return [query, *credentials_in(unquote(query))]


def credentials_in(words: str) -> Iterator[str]:
    """The parts of a command, a header or a URL that follow a secret's name."""
    follows_a_name = False
    for piece in _PIECE.findall(words):
        is_a_scheme = piece.lower() in ("bearer", "basic", "token")
        if follows_a_name and not is_a_scheme and piece[0] != "-":
            yield piece
        follows_a_name = is_a_scheme or ("/" not in piece and is_secret_name(piece))


def named_secrets(name: str, value: Any) -> Iterator[str]:
    """The value if its name says that it is a secret, and the credentials within it."""
    for text in _texts(value) if is_secret_name(name) else ():
        yield from (text, *credentials_in(unquote(text)))
        if login := re.fullmatch(r"[\w.@-]+:([^/].*)", text):
            yield login[1]


def _texts(value: Any) -> Iterator[str]:
    """Each text and each long number in a value, with the defaults of its variables."""
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield VARIABLE.sub(lambda variable: variable[2] or "", value)
    elif type(value) is int and len(str(value)) > 5:  # a shorter one is a size or a token's id
        yield str(value)


def _forms(secret: str) -> set[str]:
    """The ways in which a log, a URL or a script may spell it."""
    line = " ".join(secret.split())
    escaped = (repr(secret), ascii(secret), json.dumps(secret))
    in_a_url = (unquote(secret), quote(secret, safe="", errors="replace"))
    in_a_shell = shlex.quote(line).removeprefix("'").removesuffix("'")
    plain = (secret, line, in_a_shell, *secret.splitlines())
    return {*plain, *in_a_url, *(each[1:-1] for each in escaped)}


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Scrubber:
    """Replaces secrets in text and in tables with `***`."""

    def __init__(
        self,
        secrets: Iterable[str],
        tables: Iterable[tuple[Mapping[str, Any], Place]] = (),
        public: Iterable[str] = (),
    ) -> None:
        """`secrets` are hidden wherever they stand, and so are the credentials in `tables`.

        Another hidden value may be a mere word. If it reads as one, or is part of what is `public`
        anyway, it is hidden only after its own name.
        """
        certain, possible, shown = set(secrets), set[str](), list(public)
        self._after_names: dict[str, set[str]] = {}
        for table, place in tables:
            certain.update(url_passwords(table))
            shown += _texts(published(table, place))
            for name, value in hidden_in(table, place):
                texts = list(_texts(value))
                certain.update(named_secrets(name, value))
                certain.update(credentials_in(unquote(" ".join(texts))))
                possible.update(texts, *map(_pieces, texts))
                forms = _forms(value if isinstance(value, str) else repr(value))
                self._after_names.setdefault(name, set()).update(forms - {"", HIDDEN})
        possible.update(part for text in certain for part in _pieces(text) if looks_random(part))
        known = "\n".join(shown)
        certain.update(
            text
            for text in possible
            if len(text) >= _SHORTEST_UNNAMED and not _ORDINARY.fullmatch(text)
            if text not in known
        )
        forms = {
            form
            for secret in certain
            for form in _forms(secret)
            if len(form.strip()) >= _SHORTEST and form.lower() not in SWITCHES
        }
        words = {form for form in forms if _ORDINARY.fullmatch(form) or form.isdigit()}
        self._pattern = re.compile(
            rf"{_any_of(forms - words)}|(?<![A-Za-z\d])(?:{_any_of(words)})(?![A-Za-z\d])"
            f"|{HUB_TOKEN}"
        )

    def text(self, text: str) -> str:
        text = self._pattern.sub(HIDDEN, text)
        for name, forms in self._after_names.items():
            if name in text:
                named = rf"""(?<!\w)({re.escape(name)}['"]?(?:=|: | = )['"]?)"""
                text = re.sub(rf"{named}(?:{_any_of(forms)})(?!\w)", rf"\1{HIDDEN}", text)
        met = [each for each in dict.fromkeys(url_passwords(text)) if len(each) >= _SHORTEST]
        text = without_passwords(text)
        for password in sorted(met[:_MOST_PASSWORDS], key=len, reverse=True):
            text = text.replace(password, HIDDEN)
        return text

    def table(self, table: Mapping[str, Any], place: Place) -> dict[str, Any]:
        """A copy to publish. A bare `${NAME}` stays, since it reveals nothing."""
        return published(self._scrubbed(table), place)

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._scrubbed(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if not isinstance(value, str) or ONLY_A_VARIABLE.fullmatch(value):
            return value
        address = without_url_passwords(value)
        return address if self.text(address) == address else HIDDEN


def _pieces(text: str) -> list[str]:
    """The parts of a value that a log may repeat alone, if they are more than words."""
    parts = [part for piece in _PIECE.findall(text) for part in piece.split("/")]
    numbered = (part for part in parts if re.search(r"\d", part) or looks_random(part))
    return [part for part in numbered if not re.fullmatch(r"[\d.]*\.\d+", part)]
