"""Find the lines of a server's log that say why it ended."""

import re

from conformance.results.wording.text import printable

_MOST_LINES = 6
# What vLLM puts before each line of a traceback: its process, and its logger's heading.
_PREFIX = re.compile(r"^(?:\(\w+ pid=\d+\) )?(?:ERROR [\d: -]+\[[^\]]*\] ?)?", re.M)
_STAMP = re.compile(r"^[\d.]+ [A-Z] ")  # llama-server's time and level
_LEVEL = re.compile(r"(?:[\d.]+ (?P<letter>[A-Z])|(?P<word>DEBUG|INFO|WARNING)) ")
_ERROR = re.compile(
    r"^[\w.]*(?:Error|Exception)\b|(?i:\berror\b|\bfatal\b|\bfailed\b|not found$)|what\(\):"
)


def plain(log: str) -> str:
    """Without colours and prefixes, so that its tracebacks read like any other."""
    return _PREFIX.sub("", printable(log))


def telling_lines(log: str) -> list[str]:
    """In the log's order: the first is usually the cause, and the rest follow from it."""
    found: dict[str, None] = {}
    for line in log.splitlines():
        level = _LEVEL.match(line)
        if level["letter"] == "E" if level else _ERROR.search(line) and not line.startswith(" "):
            found[_STAMP.sub("", line).strip()] = None
    return list(found)[-_MOST_LINES:]
