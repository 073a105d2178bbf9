"""The arguments of `conformance.check`, in a form that can be sent to another process."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conformance.results.folder import holds_a_run, new_run_id
from conformance.results.invocation import Invocation, Places
from conformance.worker.protocol.live import LiveFacts
from conformance.worker.protocol.records import Record

File = str | os.PathLike[str]
PROMPTS_FILE = "prompts.json"  # in the run folder, for those that were given as texts or records
_NAMES_A_FILE = re.compile(r"\S+\.(txt|text|json|jsonl)", re.IGNORECASE)


class Arguments(Record):
    """`source` and `tokenizer` may be Hub ids."""

    source: str | None
    checks: list[str] | None
    prompt_files: list[str]
    prompts: str  # a JSON array; empty if there are none
    out: str
    revision: str | None
    tokenizer: str | None
    trust_remote_code: bool

    @classmethod
    def of(
        cls,
        source: File | None,
        checks: str | Iterable[str] | None,
        prompts: File | Iterable[File | Mapping[str, Any]] | None,
        out: File | None,
        revision: str | None,
        tokenizer: File | None,
        trust_remote_code: bool,
    ) -> "Arguments":
        """Raises TypeError or ValueError."""
        folder = _absolute(Path("reports", "runs", new_run_id()) if out is None else out, "out")
        if holds_a_run(Path(folder)):
            raise ValueError(f"{folder} holds a run already: pass another folder as out=.")
        if isinstance(checks, str):
            checks = checks.replace(",", " ").split()
        if not isinstance(revision, str | None):
            raise TypeError("revision= must be a text: a branch, a tag or a commit.")
        return cls(
            _place(source, "source"),
            None if checks is None else list(map(str, checks)),
            *_files_and_records(prompts),
            folder,
            revision,
            _place(tokenizer, "tokenizer"),
            bool(trust_remote_code),
        )

    @property
    def folder(self) -> Path:
        return Path(self.out)

    def invocation(self, facts: LiveFacts) -> Invocation:
        """The call that repeats the run. It names no path of this machine, and no prompt."""
        places = Places()

        def shown(name: str | None) -> str | None:
            return places.file(name) if name and os.path.isabs(name) else name

        files = [*self.prompt_files, *[str(self.folder / PROMPTS_FILE)] * bool(self.prompts)]
        keywords = {
            "source": shown(facts.adapter or facts.source),
            "revision": facts.adapter_revision if facts.adapter else facts.revision,
            "tokenizer": shown(self.tokenizer),
            "trust_remote_code": self.trust_remote_code,
            "checks": self.checks,
            "prompts": list(map(shown, files)),
        }
        words = ["model", *(f"{name}={value!r}" for name, value in keywords.items() if value)]
        command = f"conformance.check({', '.join(words)})"
        return Invocation(command=command, in_python=True, files=places.files)


def _text(name: object, keyword: str) -> str:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{keyword}= must be a name or a path, and is a {type(name).__name__}.")
    if not (text := os.fsdecode(name)).strip():
        raise ValueError(f"{keyword}= is empty.")
    return text


def _absolute(name: object, keyword: str) -> str:
    return os.path.abspath(os.path.expanduser(_text(name, keyword)))


def _place(name: object, keyword: str) -> str | None:
    """A Hub id stays as it is."""
    if name is None:
        return None
    path = _absolute(name, keyword)
    return path if isinstance(name, os.PathLike) or os.path.exists(path) else str(name)


def _files_and_records(prompts: Any) -> tuple[list[str], str]:
    """A text alone names a file. In a list it is a prompt, unless it looks like a file's name."""
    if isinstance(prompts, str | os.PathLike):
        return [_absolute(prompts, "prompts")], ""
    files, records = [], []
    for each in [prompts] if isinstance(prompts, Mapping) else prompts or ():
        is_a_name = isinstance(each, str) and _NAMES_A_FILE.fullmatch(each)
        if is_a_name or isinstance(each, os.PathLike) or _is_an_existing_file(each):
            files.append(_absolute(each, "prompts"))
        elif isinstance(each, str | Mapping):
            records.append(each if isinstance(each, str) else dict(each))
        else:
            raise TypeError(
                f"prompts= holds a {type(each).__name__}. Give texts, paths of files, or records "
                'such as {"messages": [...]}.'
            )
    return files, json.dumps(records, indent=1) if records else ""


def _is_an_existing_file(text: object) -> bool:
    """A bare word is a prompt, even if a file has that name."""
    return isinstance(text, str) and bool(os.path.dirname(text)) and os.path.isfile(text)
