"""Find and read the entries that releases 0.1.0 and 0.2.0 left in the store."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from conformance.matrix.cells import CellPlan
from conformance.references.code import code_by_versions, packages_used
from conformance.references.digests import digest_of
from conformance.references.store import Store
from conformance.results.files import write_atomically
from conformance.worker.protocol.software import Software


def from_version_1(value: Any) -> Any:
    """Version 1 wrote 0 for a routing margin that it had not measured; now that is NaN."""
    for path in value.get("paths", ()):
        if (margins := path.get("routing_margins")) is not None:
            path["routing_margins"] = np.where(margins == 0, np.nan, margins)
    return value


def place_of_control(software: Software) -> str:
    """Those releases used the CPU's half-precision kernels, so each kind of CPU had its own."""
    return digest_of(software.instructions)[:16]


class CodeUnderVersions:
    """Records which package contents the store has seen under each set of version numbers.

    Earlier releases identified the reference's code by version numbers alone. Their entries serve
    unmodified packages. They stop serving once two different contents have been seen under the
    same numbers, because either content may have computed them.
    """

    def __init__(self, cache: Path) -> None:
        self._store = Store(cache / "versions")
        self._references = Store(cache / "references")

    def meet(self, software: Software, cell: CellPlan) -> bool:
        """Whether the entries that name only its version numbers may serve this software."""
        packages = {name: code for name, code in software.packages.items() if name != "peft"}
        versions = digest_of(code_by_versions(software, cell))
        contents = digest_of({name: code.digest for name, code in packages.items()})[:16]
        if contents not in (met := self._store.variants(versions)):
            self._store.put(versions, True, contents)
        used = packages_used(software, cell).values()
        is_modified = any(code.modified and not code.is_on_pythonpath for code in used)
        return not is_modified and set(met) <= {contents}

    def places(
        self,
        software: Software,
        cell: CellPlan,
        variables: dict[str, str],
        key: str,
        key_in_version_1: str,
    ) -> Iterator[tuple[str, str]]:
        """The keys and variants under which an earlier release may have stored this reference."""
        if not self.meet(software, cell):
            return
        by_versions = digest_of([code_by_versions(software, cell), variables])[:16]
        yield key, by_versions
        variant = digest_of([software.torch, software.transformers, cell.reference.env])[:16]
        entry = self._references.path(key_in_version_1, variant)
        if entry.exists() and _claim(entry, cell.id.target, by_versions):
            yield key_in_version_1, variant


def _claim(entry: Path, target: str, variant: str) -> bool:
    """Whether an entry of version 1 may serve a target whose reference has this variant now.

    Such an entry does not record its tokenizers or PYTHONPATH. So it is tied to the variant with
    which the target first uses it, and no longer serves that target once that changes.
    """
    record = entry.with_suffix(".adopted")
    claims: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        claims = json.loads(record.read_bytes())
    if target not in claims:
        claims[target] = variant
        with contextlib.suppress(OSError):  # a copied store may be read-only
            write_atomically(record, json.dumps(claims).encode())
    return claims[target] == variant
