"""Finds the data that ships with the package: in the checkout if we run from one."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PACKAGE = Path(__file__).resolve().parent
_PACKAGED = PACKAGE / "data"
_ROOT = _PACKAGED if _PACKAGED.is_dir() else PACKAGE.parent

FIXTURES = _ROOT / "fixtures"
CHECKS_MANUAL = _ROOT / "docs" / "checks.md"
GLOSSARY = _ROOT / "docs" / "glossary.md"
MATRICES = _ROOT / "matrices"
TEMPLATES = _ROOT / "reports" / "templates"


def read_toml(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8-sig"))


@cache
def fixture(name: str) -> dict[str, Any]:
    return read_toml(FIXTURES / f"{name}.toml")
