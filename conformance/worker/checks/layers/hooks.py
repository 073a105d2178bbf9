"""Visit each tensor that modules take and give, under a name that is the same in every run."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from functools import partial
from typing import Any

import torch

from ...model.generation import Forcer
from ...model.loaded import LoadedModel
from ...model.routing import Routers, routes
from ...protocol.channel import progress
from ...protocol.decoding import ForcedPath
from ..watching import decode, forcer_for

_STATE = re.compile("mask|past|cache")  # their layout varies with the kernel and the dtype
_ROOT = "(model)"
_OUTSIDE = "generate()"


class ModuleWatcher:
    """Decodes along the paths as one batch, and calls `visit` and `choose` on the way."""

    def __init__(self, loaded: LoadedModel, paths: list[ForcedPath]) -> None:
        self.forcer = forcer_for(paths)
        self.width = max(len(path.prompt) for path in paths)
        self.columns = self.width  # of the running pass; a stack may cut or pad its prefill
        self._loaded, self._paths = loaded, paths
        self._running = [_OUTSIDE]
        self._sites: list[str] = []  # of the running calls
        self._calls: Counter[str] = Counter()
        self._step = -1
        self._routers = Routers(self._on_choice)

    @property
    def step(self) -> int:
        """0 is the prefill."""
        return len(self.forcer.steps)

    def begin_pass(self) -> None:
        raise NotImplementedError

    def visit(self, site: str, owner: str, tensor: torch.Tensor) -> torch.Tensor:
        """`owner` is the module whose own code made the tensor."""
        raise NotImplementedError

    def choose(
        self, site: str, owner: str, scores: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor | None:
        """Sees a router's choice, and may give another."""
        raise NotImplementedError

    def watch(self) -> Forcer:
        with contextlib.ExitStack() as hooks:
            for name, module in self._loaded.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    # Around any hooks that are there, which count as part of the module.
                    before, after = (partial(f, name or _ROOT) for f in (self._before, self._after))
                    first = module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                    hooks.enter_context(first)
                    hooks.enter_context(module.register_forward_hook(after))
            if routes(self._loaded.text_config.to_dict()):
                hooks.enter_context(self._routers)
            decode(self._loaded, self._paths, self.forcer)
        return self.forcer

    def _before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        if name == _ROOT or self._step != self.step:  # a stack may bypass the outermost call
            ids = kwargs.get("input_ids", args[0] if args else None) if name == _ROOT else None
            usual = 1 if self.step else self.width
            self._step, self.columns = self.step, usual if ids is None else ids.shape[-1]
            self._routers.tokens = len(self._paths) * self.columns
            self._calls.clear()
            progress(f"modules at step {self.step + 1}")
            self.begin_pass()
        # Models loop over a set of their layer types, whose order varies from process to process.
        kinds = [each for each in (*args, kwargs.get("layer_type")) if isinstance(each, str)]
        called = " ".join([name, *kinds])
        self._calls[called] += 1
        self._sites.append(f"{called} {self._calls[called]}")
        caller, site = self._running[-1], f"{self._sites[-1]} in"
        self._running.append(name)
        if self._is_within_experts():
            return None
        return self._mapped(args, site, caller, 2), self._mapped(kwargs, site, caller, 2)

    def _after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        is_hidden = self._is_within_experts()
        self._running.pop()
        if name == _ROOT:
            self._routers.tokens = 0
        site = f"{self._sites.pop()} out"
        return output if is_hidden else self._mapped(output, site, name, 1)

    def _is_within_experts(self) -> bool:
        """The order of their rows varies with the kernel, so the experts are judged as one."""
        return any(name.endswith(".experts") for name in self._running[:-1])

    def _on_choice(self, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor | None:
        owner = self._running[-1]
        self._calls[f"{owner} choice"] += 1
        return self.choose(
            f"{owner} choice {self._calls[f'{owner} choice']}", owner, scores, chosen
        )

    def _mapped(self, value: Any, site: str, owner: str, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.numel()
            return (
                self.visit(site, owner, value) if is_plain and value.dtype != torch.bool else value
            )
        if depth and isinstance(value, dict):
            for key in [key for key in value if not _STATE.search(str(key))]:
                value[key] = self._mapped(value[key], f"{site} {key}", owner, depth - 1)
        elif depth and type(value) in (tuple, list):
            items = (
                self._mapped(v, f"{site} {at}", owner, depth - 1) for at, v in enumerate(value)
            )
            return type(value)(items)
        return value
