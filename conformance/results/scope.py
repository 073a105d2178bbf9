"""What a matrix asks of a target, whichever of its cases a run has selected."""

from pydantic import BaseModel


class Scope(BaseModel):
    """A target's models, dtypes and checks. It tells unselected cases from removed ones."""

    models: dict[str, list[str]] = {}  # the dtypes of each
    checks: dict[str, list[str]] = {}  # by dtype; a lab's own only where `checks` names them
    # By dtype, the shipped checks that apply and that the matrix does not list. Older runs lack it.
    unlisted: dict[str, list[str]] | None = None

    def has_cell(self, model: str, dtype: str) -> bool:
        return dtype in self.models.get(model, ())

    def has_case(self, model: str, dtype: str, check: str) -> bool:
        return self.has_cell(model, dtype) and check in self.checks.get(dtype, ())
