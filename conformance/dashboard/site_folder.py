"""Replace the site in a folder that may hold the user's own files too."""

import contextlib
import errno
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from conformance.exports import features
from conformance.exports.support import CSV_HEAD, MARKDOWN_MARK
from conformance.results.files import write_atomically, write_together

MANIFEST = ".llm-conformance-files.json"  # the digest of each file that we wrote, by its address
_SUBFOLDERS = ("devices", "targets", "nights", "cases", "statements", "badges", "scripts")
_TOP_PAGES = ("index.html", "failures.html", "glossary.html")
_FIRST_LINES = {
    "support.md": MARKDOWN_MARK,
    "support.csv": ",".join(CSV_HEAD),
    "features.md": features.MARKDOWN_MARK,
}
# Markers of a page that we wrote; pages of release 0.1.0 have only the second.
_OUR_MARKERS = (
    b'<meta name="generator" content="llm-conformance">',
    b'<nav><a href="index.html">LLM conformance</a>',
)


def refuse_foreign_site(folder: Path) -> None:
    """Refuse to overwrite another site. Extra pages beside ours, like 404.html, may stay."""
    files = sorted(file for file in folder.glob("*.htm*") if file.suffix in (".htm", ".html"))
    pages = {file: text for file in files if file.is_file() and (text := file.read_bytes())}
    foreign = [file for file, text in pages.items() if _is_foreign(text)]
    foreign = [
        file for file in foreign if file.name.lower() in _TOP_PAGES or len(foreign) == len(pages)
    ]
    for name, start in _FIRST_LINES.items():
        text = (folder / name).read_bytes() if (folder / name).is_file() else b""
        if text and start.encode() not in text.partition(b"\n")[0]:
            foreign.append(folder / name)
    if foreign:
        raise _refusal(folder, foreign[0].name)


def _is_foreign(page: bytes) -> bool:
    return bool(page) and not any(sign in page for sign in _OUR_MARKERS)


def _refusal(folder: Path, address: str) -> FileExistsError:
    problem = f"{address} there is not a page that llm-conformance wrote"
    return FileExistsError(errno.EEXIST, problem, str(folder))


def replace_site(folder: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Write each content at its address, and delete our other files. Raises OSError."""
    earlier, written = _read_manifest(folder), {}

    def placed() -> Iterator[tuple[Path, bytes]]:
        for address, content in files:
            written[address] = _digest(content)
            path = folder / address
            # Only a statement has a name so plain that a page of the user's may have it too.
            is_statement = address.startswith("statements/")
            if is_statement and path.is_file() and _is_foreign(path.read_bytes()):
                raise _refusal(folder, address)
            yield path.resolve() if path.is_symlink() else path, content
        # The old files stay listed until they are deleted, in case this build is stopped.
        yield folder / MANIFEST, json.dumps(earlier | written, indent=0).encode()

    for name in _SUBFOLDERS:
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_together(placed())
    # Or a case that passes now would keep its red page. A file that was edited is the user's.
    stale = {address: digest for address, digest in earlier.items() if address not in written}
    for name in _SUBFOLDERS:
        for file in (folder / name).iterdir():
            digest = stale.get(f"{name}/{file.name}")
            if digest and file.is_file() and digest == _digest(file.read_bytes()):
                file.unlink()
    if stale:
        write_atomically(folder / MANIFEST, json.dumps(written, indent=0).encode())


def _read_manifest(folder: Path) -> dict[str, str]:
    """With none that can be read, no file is known to be ours."""
    with contextlib.suppress(OSError, ValueError):
        text = (folder / MANIFEST).read_text(encoding="utf-8-sig")
        return TypeAdapter(dict[str, str]).validate_json(text)
    return {}


def _digest(content: bytes) -> str:
    """Git may change the line ends of a site that is kept in a repository."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:32]
