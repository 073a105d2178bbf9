"""A model that a stack has loaded."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoints.pretrained import load_tokenizer
from ..protocol.checkpoints import ModelFiles
from ..protocol.dtypes import Approximation
from ..protocol.loading import LoadReport
from ..protocol.placement import Compilations
from ..protocol.quantisation import InputScale, Rounding
from ..stacks.base import Stack
from ..stacks.quantised_matrices import Matrix
from .kinds import Inputs
from .stopwatch import Stopwatch

if TYPE_CHECKING:
    from ..streaming.streamed import Stream


@dataclass
class LoadedModel:
    """A torch model, with the stack that placed it and what is known of its weights."""

    is_engine = False
    model: Any
    stack: Stack
    files: ModelFiles
    missing: list[str]
    parameters: int  # 0 where the stack hides them
    loaded_in_fp32: set[str]  # the weights that were fp32 before the stack placed them
    inputs: Inputs
    rounded_inputs: dict[str, Rounding] = field(default_factory=dict)  # of layers, in a control
    input_scales: dict[str, InputScale] = field(default_factory=dict)  # where those are fixed
    distances: dict[str, float] = field(default_factory=dict)  # of imported matrices
    approximations: list[Approximation] = field(default_factory=list)  # of a control
    has_other_kernels: bool = False  # as the control of fp32 has
    most_compilations: Compilations | None = None  # since they were last taken
    stream: Stream | None = None  # of a reference whose weights stay on disk
    unwatched_scores: dict[str, torch.Tensor] = field(default_factory=dict)  # by paths

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.files)

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.stack)

    @property
    def text_config(self) -> Any:
        return getattr(self.model.config, "text_config", None) or self.model.config

    @property
    def eos_ids(self) -> list[int]:
        return as_list(self.model.generation_config.eos_token_id)

    @cached_property
    def quantised(self) -> list[Matrix]:
        return self.stack.quantised(self.model)

    @cached_property
    def quantised_names(self) -> set[str]:
        return {matrix.name for matrix in self.quantised}

    @cached_property
    def head(self) -> str:
        """The name of the layer that gives the scores."""
        find = getattr(self.model, "get_output_embeddings", None)
        if find is None or (head := find()) is None:
            return "lm_head"
        return next(name for name, module in self.model.named_modules() if module is head)

    def report(self) -> LoadReport:
        return LoadReport(
            missing=self.missing,
            parameters=self.parameters,
            reports_missing=self.stack.reports_missing,
            shows_layers=self.stack.shows_layers,
            shows_operators=self.stack.shows_operators,
            kind=self.inputs.kind,
        )

    def tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.long).to(self.stack.input_device(self.model))


def as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)
