"""One forward pass, with no cache, for several paths that begin alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..model.kinds import takes
from ..model.loaded import LoadedModel
from ..model.traces import on_host

_NO_PARENT = -1


class TextTree:
    """The tokens of some paths, each shared beginning once. A path is a prompt and its reply.

    If all are prefixes of the longest, the pass is a plain one. Otherwise the branches follow the
    trunk, and a mask shows each token only its own path. Some models ignore such a mask.
    """

    def __init__(self, paths: Iterable[tuple[list[int], list[int]]]) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and token
        texts = [(prompt + reply[:-1], len(reply)) for prompt, reply in paths]
        self._add(max((text for text, _ in texts), key=len))
        trunk = len(self)
        self._steps = [self._add(text)[-steps:] for text, steps in texts]
        self._is_plain = len(self) == trunk

    def __len__(self) -> int:
        return len(self._nodes)

    def scores(self, loaded: LoadedModel) -> list[torch.Tensor]:
        """For each path, a row for each token of its reply."""
        model, ids = loaded.model, loaded.tensor([[token for _, token in self._nodes]])
        arguments: dict[str, Any] = {} if self._is_plain else self._branching(model.dtype)
        if self._is_plain and takes(model, "attention_mask"):
            arguments["attention_mask"] = torch.ones_like(ids)
        wanted = torch.tensor([node for nodes in self._steps for node in nodes])
        if keeps_few := takes(model, "logits_to_keep"):
            arguments["logits_to_keep"] = wanted
        with torch.no_grad():
            logits = model(input_ids=ids, use_cache=False, return_dict=True, **arguments).logits[0]
        found = on_host(logits if keeps_few else logits[wanted])
        return list(found.split([len(nodes) for nodes in self._steps]))

    def _add(self, text: list[int]) -> list[int]:
        nodes = [_NO_PARENT]
        for token in text:
            nodes.append(self._nodes.setdefault((nodes[-1], token), len(self)))
        return nodes[1:]

    def _branching(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        sees = torch.eye(len(self), dtype=torch.bool).numpy()
        for (parent, _), node in self._nodes.items():
            if parent != _NO_PARENT:
                sees[node] |= sees[parent]
        seen = torch.from_numpy(sees)
        mask = torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
        return {"attention_mask": mask[None, None], "position_ids": seen.sum(1)[None] - 1}
