"""How to repeat a run on another machine."""

import os
import re
import shlex
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from conformance.results.secrets.scrubber import Scrubber


class Invocation(BaseModel):
    """What began a run, without the paths of the machine that it ran on."""

    model_config = ConfigDict(frozen=True)

    command: str  # a line for a POSIX shell
    in_python: bool = False  # it is a call instead, which was given a model that was loaded already
    files: list[str] = []  # those that the folder in which it is run must hold
    variables: dict[str, str] = {}  # those that must be set, and what to set each to

    def without_secrets(self, scrubber: Scrubber) -> "Invocation":
        files = [scrubber.text(file) for file in self.files]
        return self.model_copy(update={"command": scrubber.text(self.command), "files": files})

    @property
    def needs(self) -> list[str]:
        """A sentence for each thing to do first."""
        folder = [f"Run it in a folder that holds {', '.join(self.files)}."] * bool(self.files)
        return folder + [f"Set {name} to {what}." for name, what in self.variables.items()]


class Places:
    """Puts words that hold on any machine in place of this machine's paths."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._files: dict[str, Path] = {}

    @property
    def files(self) -> list[str]:
        return list(self._files)

    def file(self, typed: str | Path) -> str:
        """Its path from the current folder if it is below that, and else its name."""
        path, here = Path(os.path.abspath(os.path.expanduser(typed))), Path.cwd()
        is_below = here in path.parents and here != Path(here.anchor)
        names = [path.relative_to(here)] if is_below else []
        # A file that has another's name keeps as many of its folders as tell the two apart.
        names += [Path(*path.parts[-count:]) for count in range(1, len(path.parts))]
        free = (name for name in map(Path.as_posix, names) if self._files.get(name, path) == path)
        if (name := next(free, None)) is None:
            return str(path)
        self._files[name] = path
        return f"./{name}"

    def variable(self, name: str, meaning: str) -> str:
        self.variables[name] = meaning
        return f"${name}"

    def line(self, words: list[str]) -> str:
        def quoted(word: str) -> str:
            is_ours = re.fullmatch(r"\$\w+", word) and word[1:] in self.variables
            return f'"{word}"' if is_ours else shlex.quote(word)

        return " ".join(map(quoted, words))

    def invocation(self, words: list[str]) -> Invocation:
        return Invocation(command=self.line(words), files=self.files, variables=self.variables)
