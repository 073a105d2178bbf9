"""MLX through mlx-lm, on a Mac's GPU (`mps`) or on a CPU."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...model.generation import FORBIDDEN
from ...model.schemes import scheme_among
from ...model.traces import WATCHED_TOKENS, summarise
from ...protocol.checkpoints import ModelFiles
from ...protocol.decoding import Force, ForcedPath, Observed
from ...protocol.dtypes import FLOAT_DTYPES
from ...protocol.exchanges import ApiRequest, Exchange, Send
from ...protocol.handlers import handles_in_engine
from ...protocol.loading import LoadReport
from ...protocol.quantisation import Rounding, Scheme
from ...protocol.replies import FreeReply, Wanted
from ...stacks import base
from ...stacks.quantised_matrices import Matrix
from ..engines.local import LocalEngine
from ..engines.replies import Written
from ..engines.samplers import MLX
from .requests import answer

_GROUP = 64
_MOST_SCORES = 2 * WATCHED_TOKENS


class Stack(base.Stack):
    """The `mlx` stack."""

    packages = ("mlx",)
    reports_placement = True
    loads_with_transformers = shares_torchs_cards = False

    def why_absent(self) -> str | None:
        import mlx.core as mx

        return None if self.kind == "cpu" or mx.metal.is_available() else "MLX finds no Metal GPU"

    def engine(self, files: ModelFiles) -> Any:
        return _Model(self, files)

    def release(self) -> None:
        """Nothing to do: its worker ends with the cell."""


class _Model(LocalEngine):
    """Decodes through mlx-lm's own loop, in which a logits processor forces the path."""

    reply_abilities = replace(MLX, most_scores=_MOST_SCORES)

    def __init__(self, stack: Stack, files: ModelFiles) -> None:
        import mlx.core as mx

        mx.set_default_device(mx.cpu if stack.kind == "cpu" else mx.gpu)  # before mlx-lm's stream
        from mlx_lm import utils

        super().__init__(stack, files)
        folder = Path(files.artifact or files.folder, files.load.get("subfolder", ""))
        self._model, config = utils.load_model(folder, trust_remote_code=files.trust_remote_code)
        self._end_tokens = config.get("eos_token_id")
        if stack.compute != "auto":
            self._model.set_dtype(getattr(mx, FLOAT_DTYPES[stack.compute]))
        if stack.dtype in ("int8", "int4") and "quantization" not in config:
            group, bits = stack.wanted.get("group_size", _GROUP), int(stack.dtype[len("int") :])
            utils.quantize_model(self._model, config, group, bits)
        mx.eval(self._model.parameters())
        self.quantised = self._matrices()

    def report(self) -> LoadReport:
        return replace(super().report(), summary="mlx-lm has loaded every weight.")

    def _matrices(self) -> list[Matrix]:
        layers = dict(sorted(self._model.named_modules(), key=lambda pair: pair[0]))
        found = []
        for name, layer in layers.items():
            if not hasattr(layer, "scales"):
                continue
            rounding = Rounding(f"int{layer.bits}", layer.group_size, symmetric=False)
            read = partial(_dequantised, layer) if layer.weight.ndim == 2 else None
            found.append(Matrix(name, rounding, read, is_embedding="Embed" in type(layer).__name__))
            if found[-1].is_embedding and "lm_head" not in layers:  # it serves as the head too
                found.append(Matrix("lm_head", rounding, read))
        return found

    @property
    def computes_in(self) -> str:
        import mlx.core as mx

        dtype = str(self._model(mx.array([[5]])).dtype).rpartition(".")[2]
        return next(name for name, spelt in FLOAT_DTYPES.items() if spelt == dtype)

    def scheme(self) -> Scheme | None:
        return scheme_among(self.quantised, self.computes_in, None, "lm_head")

    def fallbacks(self) -> list[str]:
        due = self.stack.compute
        found = self.computes_in
        return [] if due in ("auto", found) else [f"MLX computes in {found}, not in {due}."]

    def _decoded(self, prompt: list[int], steps: int, **more: Any) -> Any:
        """Each step's token and log-probabilities."""
        import mlx.core as mx
        from mlx_lm.generate import generate_step

        return generate_step(mx.array(prompt), self._model, max_tokens=steps, **more)

    def write(self, wanted: list[Wanted]) -> list[Written]:
        return list(map(self._written, wanted))

    def _written(self, wanted: Wanted) -> Written:
        import mlx.core as mx
        from mlx_lm.sample_utils import make_sampler

        if wanted.seed is not None:
            mx.random.seed(wanted.seed)
        how = wanted.sampler
        sampler = how and make_sampler(how.temperature, how.top_p, how.min_p, top_k=how.top_k)
        written = Written(FreeReply([], cached=0))
        for token, logprobs in self._decoded(wanted.prompt, wanted.steps, sampler=sampler):
            written.reply.tokens.append(token)
            if wanted.scores:
                top = _on_host(logprobs).topk(min(wanted.scores, _MOST_SCORES, logprobs.size))
                written.tops.append(list(zip(top.indices.tolist(), top.values.tolist())))
            if wanted.stops and token in self.eos_ids:
                return replace(written, stopped=True)
        return written

    @handles_in_engine(Send)
    def send(self, requests: list[ApiRequest], together: bool = False) -> list[Exchange]:
        return [answer(self._model, self.tokenizer, self._own_tokenizer, each) for each in requests]

    @cached_property
    def _own_tokenizer(self) -> Any:
        from mlx_lm import utils

        trust = {"trust_remote_code": self.files.trust_remote_code}
        return utils.load_tokenizer(Path(self.files.tokenizer), trust, self._end_tokens)

    @handles_in_engine(Force)
    def force(self, paths: list[ForcedPath]) -> list[Observed]:
        return list(map(self._forced, paths))

    def _forced(self, path: ForcedPath) -> Observed:
        import mlx.core as mx

        scores: list[torch.Tensor] = []

        def steer(tokens: Any, logits: Any) -> Any:
            if len(scores) == len(path.tokens):  # the loop runs a step ahead
                return logits
            scores.append(_on_host(logits[0]))
            is_due = mx.arange(logits.shape[-1]) == path.tokens[len(scores) - 1]
            return mx.where(is_due, 0.0, FORBIDDEN)[None]

        steps = self._decoded(path.prompt, len(path.tokens), logits_processors=[steer])
        tokens = [token for token, _ in steps]
        trace = summarise(scores, path.watched)
        return Observed(path.prompt, tokens, len(scores), trace, first_tokens=1, cached=0)


def _on_host(array: Any) -> torch.Tensor:
    import mlx.core as mx

    return torch.from_numpy(np.array(array.astype(mx.float32)))


def _dequantised(layer: Any) -> torch.Tensor:
    import mlx.core as mx

    how = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    return _on_host(mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **how))
