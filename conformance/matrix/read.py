"""From a matrix file to a validated matrix."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from conformance import shipped
from conformance.matrix import names
from conformance.matrix.cells import Matrix, expand_cells
from conformance.matrix.layers import MatrixError, MergedMatrix, locate, not_found
from conformance.matrix.own_stack import names_a_file
from conformance.matrix.schema import Document, Key, table_at
from conformance.matrix.secrets import scrubber_for
from conformance.matrix.variables import Variables
from conformance.matrix.variants import with_variants
from conformance.worker.protocol.server_command import PLACEHOLDER

# Workers start in a scratch folder, so these must not stay relative.
PATH_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH", "HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE")
LIVE_VARIABLE = "CONFORMANCE_HAS_LIVE_MODEL"  # set in the process that `conformance.check` starts
ONLY_THE_CALLER = (
    "this run judged a model in the memory of the process that called conformance.check(). No "
    "command can load that model again with its patches: repeat the call."
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PROBLEMS = {
    "missing": "is missing; add it.",
    "too_short": "is empty; give at least one.",
    "string_too_short": "is empty; give a value.",
    "string_type": "must be text in quotes.",
    "bool_type": "must be true or false, with no quotes.",
    "float_type": "must be a number, with no quotes.",
    "int_type": "must be a whole number, with no quotes.",
    "date_type": "must be a day, like 2031-01-31.",
    "dict_type": "must be a table.",
    "model_type": "must be a table.",
    "list_type": "must be a list (for rules, write [[exclude]] or [[known]] with double brackets).",
}


def read_matrix(
    matrix: str, folder: Path, environment: Mapping[str, str], own_checks: Sequence[str] | None = ()
) -> Matrix:
    """`matrix` is a path from `folder`, or a shipped name. Raises MatrixError.

    `own_checks` is None if the names of the lab's checks are not known.
    """
    file = locate(matrix, folder)
    if file is None:
        raise MatrixError("", (), not_found(matrix))
    layers = MergedMatrix(Variables(environment))
    layers.add(file)
    expanded = _expanded(layers.table, (), layers)
    schemes = expanded.get("quantizations")
    named = list(map(names.folded, schemes if type(schemes) is dict else ()))
    context = {"quantizations": named, "own_checks": own_checks}
    try:
        document = Document.model_validate(expanded, context=context)
    except ValidationError as error:
        raise _explained(error, layers) from None
    document = with_variants(document, expanded, layers, context)
    is_live = any(target.declaration.is_live for target in document.targets.values())
    if is_live and LIVE_VARIABLE not in environment:
        raise MatrixError(file, (), ONLY_THE_CALLER)

    return Matrix(
        file=file,
        document=document,
        cells=expand_cells(document, file, _memory_limit(environment)),
        as_written=layers.table,
        environment=environment,
        scrubber=scrubber_for(file, document, layers, expanded, environment),
        rule_files={
            table: [layers.origin((table, at)) for at in range(len(getattr(document, table)))]
            for table in ("exclude", "known")
        },
        shipped_vendor_targets=frozenset(
            name
            for name, target in document.targets.items()
            if target.stack != "torch"
            and layers.origin(("targets", name)).parent == shipped.MATRICES
        ),
    )


def _memory_limit(environment: Mapping[str, str]) -> int | None:
    if not (text := environment.get("CONFORMANCE_MEMORY", "").strip()):
        return None
    with contextlib.suppress(ValidationError):
        size = TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)([kmgt]i?)$", r"\1B", text))
        is_whole = re.fullmatch(r"[\d.]+\s*[A-Za-z]*", text)  # pydantic reads 4,5GB as 4
        if is_whole and size and not (text[-1].isdigit() and size < 1e6):  # 4 hardly means bytes
            return int(size)
    raise MatrixError("CONFORMANCE_MEMORY", (), f"{text!r} is not a size; write it like 4GB.")


def absolute_entries(search_path: str, folder: Path) -> str:
    entries = filter(None, search_path.split(os.pathsep))
    return os.pathsep.join(
        entry if entry.startswith("$") else _absolute(entry, folder) for entry in entries
    )


def _absolute(path: str, folder: Path) -> str:
    # Do not resolve symlinks: a virtual environment's python is one.
    return os.path.abspath(folder / os.path.expanduser(path))


def _expanded(value: Any, key: Key, layers: MergedMatrix) -> Any:
    if isinstance(value, dict):
        return {name: _expanded(item, (*key, name), layers) for name, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, (*key, at), layers) for at, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    try:
        return _expanded_text(value, key, layers)
    except ValueError as error:
        raise MatrixError(layers.origin(key), key, str(error)) from None


def _expanded_text(text: str, key: Key, layers: MergedMatrix) -> str:
    if key == ("lab",):
        return layers.variables.expand(text)
    folder = layers.origin(key).parent
    if key[0] == "prompts" and key[2:] in ((), ("file",)):
        return _absolute(layers.variables.expand(text).strip(), folder)
    if key[0] not in ("models", "targets", "features"):
        return text
    match key[3:] if key[2:3] in (("reference",), ("off",)) else key[2:]:
        case ("source" | "tokenizer" | "adapter",) | ("adapter", "source"):
            text = layers.variables.expand(text).strip()
            on_hub = _HUB_ID.fullmatch(text) and not os.path.exists(folder / text)
            return text if on_hub or not text else _absolute(text, folder)
        case ("stack",) if names_a_file(text := layers.variables.expand(text)):
            path, colon, name = text.strip().rpartition(":")
            return _absolute(path, folder) + colon + name if path else text
        case ("artifact",):
            return _absolute(layers.variables.expand(text).strip(), folder)
        case ("python",):
            written, text = text.strip(), layers.variables.expand(text).strip()
            if written and not text:  # an empty "${GAUDI_PYTHON:-}" means the running Python
                return sys.executable
            return _absolute(text, folder) if os.path.dirname(text) else text
        case ("env", name) if name in PATH_VARIABLES:
            return absolute_entries(layers.variables.expand(text), folder)
        case ("options", name, int(at)) if _is_a_servers_command(key, name, layers):
            return _anchored_word(layers.variables.expand(text), folder, is_program=at == 0)
        case ("arguments", int()):  # a feature's, which are added to such a command
            return _anchored_word(layers.variables.expand(text), folder, is_program=False)
        case ("env" | "options" | "revision" | "launcher", *_):
            return layers.variables.expand(text)
    return text


def _is_a_servers_command(key: Key, option: str | int, layers: MergedMatrix) -> bool:
    stack = str(layers.table[str(key[0])][key[1]].get("stack"))
    return names.key_name(str(option)) == "command" and names.folded(stack) == "openai"


def _anchored_word(word: str, folder: Path, is_program: bool) -> str:
    """A server starts in a scratch folder, so the files that its command names must be absolute."""
    if os.path.isabs(word) or PLACEHOLDER.search(word) or word.startswith("-"):
        return word
    path = _absolute(word, folder)
    if is_program:
        return path if os.path.dirname(word) else word
    return path if re.search(r"[./\\]", word) and os.path.exists(path) else word


def _explained(error: ValidationError, layers: MergedMatrix) -> MatrixError:
    # A misspelt key also makes the right one missing, so report the misspelling first.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = tuple(part for part in first["loc"] if part != "[key]")
    if first["type"] == "extra_forbidden":
        table = table_at(key[:-1]) or Document
        problem = "unknown key; " + names.suggestion(str(key[-1]), table.model_fields)
        if len(key) == 3 and isinstance(first["input"], dict) and str(key[2])[:1].isdigit():
            problem = f'a name with a dot needs quotes: [{key[0]}."{key[1]}.{key[2]}"].'
        elif len(key) > 1 and key[-1] in Document.model_fields:
            problem = "unknown key here; move it to the top of the file, above the first table."
    elif first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    else:
        problem = _PROBLEMS.get(first["type"], first["msg"].replace("Input should", "must") + ".")
    return MatrixError(layers.origin(key), key, problem)
