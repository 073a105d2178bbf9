"""What a Python has installed, and which device it finds."""

from dataclasses import field
from typing import Optional

from .checkpoints import ModelFiles
from .frames import ModelRequest, Request
from .records import Record
from .stacks import StackSpec

COMPUTING_PACKAGES = ("torch", "transformers", "tokenizers")


class ProbeReport(Record):
    """Whether a target is there, and what it is."""

    versions: dict[str, str] = field(default_factory=dict)
    absent: Optional[str] = None  # the reason
    device_name: Optional[str] = None
    driver: Optional[str] = None
    modified: dict[str, str] = field(default_factory=dict)  # how each such package is
    missing: Optional[str] = None  # the package for lack of which it is absent
    is_kind_unknown: bool = False  # torch has no such kind of device


class Packages(Record):
    """What a stack's packages require, and what is installed."""

    asked: dict[str, list[str]]
    installed: dict[str, str]
    python: str


class PackageCode(Record):
    """The contents of a package's code."""

    digest: str
    modified: Optional[str] = None  # how it differs from a release, in words that follow its name
    is_on_pythonpath: bool = False


class Software(Record):
    """What a reference or a control depends on, besides its model."""

    torch: str
    transformers: str
    instructions: str  # of the CPU
    tokenizers: str = ""
    imported_code: str = ""  # a digest of the modules on PYTHONPATH that a reference imports
    importable_code: str = ""  # and of all that lie there
    python: str = ""  # its path
    packages: dict[str, PackageCode] = field(default_factory=dict)

    @property
    def modified(self) -> list[str]:
        return [name for name, code in self.packages.items() if code.modified]

    def __str__(self) -> str:
        modified = f" (modified: {', '.join(self.modified)})" if self.modified else ""
        versions = f"torch {self.torch}, transformers {self.transformers}"
        return f"{versions}{modified}, {self.instructions}"


class Probe(Request[ProbeReport]):
    """Look for the device. That may acquire a card."""

    stack: StackSpec


class Requirements(Request[Packages]):
    """Read the packages' metadata, without importing a vendor's."""

    stack: StackSpec


class DescribeEnvironment(Request[Software]):
    """Import torch and transformers, and describe them."""


class Fingerprint(Request[str]):
    """Give a digest, cheap to make, that changes whenever `Software` could."""


class ListCode(Request[dict[str, str]]):
    """Give the hash of each file of a package's code."""

    package: str


class ModelCodeFolders(Request[list[str]]):
    """Name the folders of transformers that hold this model's own code."""

    files: ModelFiles


class MeasurePerplexity(ModelRequest[Optional[float]]):
    """Of these texts together. None for a model that reads more than text."""

    texts: list[str]
