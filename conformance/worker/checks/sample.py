"""Sample, and record the scores that the sampler was given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from ..devices.backends import backend_for
from ..model.generation import call_generate, ignoring_eos
from ..model.loaded import LoadedModel
from ..model.traces import WATCHED_TOKENS, on_host
from ..protocol.channel import progress
from ..protocol.frames import Inapplicable
from ..protocol.handlers import handles_with_model
from ..protocol.sampling import Draws, Kernel, Sample, Sampler, SampleWide
from ..reference.truth import encode, why_no_plain_text
from ..runtime.torch_dtypes import DTYPES, name_of

_DISTINCT_ROWS = 4  # of made-up scores: sorting a row costs five times as much as drawing from it
_SCORE_SPREAD = 2.0


class _ScoreReuser:
    """Lets the model run for a few steps, and then gives the sampler variations of their scores.

    `generate()` still runs every step, with its own cuts and draws. Each row is scaled and shifted
    along the vocabulary anew, so that no two steps have the same values or the same best tokens.
    """

    def __init__(self, recorder: _TopRecorder, model_steps: int) -> None:
        self._recorder, self._model_steps = recorder, model_steps
        self._real: list[torch.Tensor] = []
        self._output: Any = None
        self._chance = np.random.default_rng(0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(self._real) < self._model_steps:
            self._real.append(on_host(scores))
            return self._recorder(input_ids, scores)
        rows, vocabulary = scores.shape
        real = self._real[self._chance.integers(1, self._model_steps)]  # the first has equal rows
        factors = torch.from_numpy(2 ** self._chance.uniform(-1, 1, (rows, 1))).float()
        varied = real.roll(int(self._chance.integers(vocabulary)), 1).mul_(factors)
        return self._recorder(input_ids, varied.to(scores.dtype).to(scores.device))

    @contextlib.contextmanager
    def sparing(self, model: Any) -> Iterator[None]:
        forward = model.forward

        @functools.wraps(forward)
        def spared(*args: Any, **kwargs: Any) -> Any:
            if len(self._real) < self._model_steps:
                self._output = forward(*args, **kwargs)
            return self._output

        with mock.patch.object(model, "forward", spared):
            yield


def _can_spare_the_model(loaded: LoadedModel) -> bool:
    """Not where a graph, or a loop of the stack's own, may join the model and the sampler."""
    model = loaded.model
    loops = [getattr(model, name, None) for name in ("generate", "sample", "_sample")]
    return loaded.stack.shows_layers and all(
        str(getattr(loop, "__module__", "")).startswith("transformers.")
        for loop in filter(None, loops)
    )


class _TopRecorder:
    def __init__(self) -> None:
        self.ids: list[np.ndarray] = []
        self.logits: list[np.ndarray] = []
        self.finite = True
        self.rounding, self.vocabulary = 0.0, 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        copied = on_host(scores)
        top = copied.topk(min(WATCHED_TOKENS, copied.shape[1]))
        self.ids.append(top.indices.numpy())
        self.logits.append(top.values.numpy())
        self.rounding, self.vocabulary = torch.finfo(scores.dtype).eps, copied.shape[1]
        if top.values[:, 0].isfinite().all():  # topk ranks NaN first
            return scores
        self.finite = False
        return torch.zeros_like(scores)  # sampling from NaN would take a CUDA context down


@handles_with_model(Sample)
def sample(
    loaded: LoadedModel,
    text: str,
    rows: int,
    steps: int,
    seed: int,
    sampler: Sampler,
    model_steps: int | None = None,
) -> Draws:
    if why := why_no_plain_text(loaded):
        raise Inapplicable(why)
    prompt = encode(loaded, text, steps)
    recorder, multinomial = _TopRecorder(), torch.multinomial
    kernels: list[Kernel] = []

    def noting(chances: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        kernels.append(Kernel(chances.device.type, name_of(chances.dtype)))
        return multinomial(chances, *args, **kwargs)

    loaded.stack.backend.seed(seed)
    with contextlib.ExitStack() as patches:
        patches.enter_context(ignoring_eos(loaded))
        patches.enter_context(mock.patch.object(torch, "multinomial", noting))
        watcher: Any = recorder
        if model_steps and _can_spare_the_model(loaded):
            watcher = _ScoreReuser(recorder, model_steps)
            patches.enter_context(watcher.sparing(loaded.model))
        output = call_generate(
            loaded, [prompt] * rows, watcher, do_sample=True, max_new_tokens=steps, **vars(sampler)
        )
    return Draws(
        tokens=output[:, len(prompt) :].numpy(),
        ids=np.stack(recorder.ids, axis=1),
        logits=np.stack(recorder.logits, axis=1),
        finite=recorder.finite,
        rounding=recorder.rounding,
        vocabulary=recorder.vocabulary,
        kernel=next((each for each in kernels if each.dtype in DTYPES), None),
    )


@handles_with_model(SampleWide)
def sample_wide(
    loaded: LoadedModel, kernel: Kernel, vocabulary: int, rows: int, steps: int, sampler: Sampler
) -> Draws:
    own = torch.device(loaded.model.device)
    device = own if own.type == kernel.kind else torch.device(kernel.kind)
    loaded.stack.backend.seed(1)
    return _drawn_wide(device, DTYPES[kernel.dtype], vocabulary, rows, steps, sampler)


@functools.cache  # no model has a part in it, so the cells of one worker share it
def _drawn_wide(
    device: torch.device,
    dtype: torch.dtype,
    vocabulary: int,
    rows: int,
    steps: int,
    sampler: Sampler,
) -> Draws:
    """The steps of transformers' own sampling."""
    seeded, copies = torch.Generator().manual_seed(0), rows // _DISTINCT_ROWS
    given = (torch.randn(_DISTINCT_ROWS, vocabulary, generator=seeded) * _SCORE_SPREAD).to(dtype)
    scores = given.to(device)
    for cut in (
        transformers.TemperatureLogitsWarper(sampler.temperature),
        transformers.TopKLogitsWarper(sampler.top_k),
        transformers.TopPLogitsWarper(sampler.top_p),
    ):
        scores = cut(None, scores)
    chances, tokens = scores.softmax(-1).repeat(copies, 1), []
    backend = backend_for(device.type, device.index or 0)
    for step in range(steps):
        backend.mark_step()  # so that every draw is one and the same graph
        progress(f"sampling from {vocabulary:,} tokens, step {step + 1} of {steps}")
        tokens.append(torch.multinomial(chances, num_samples=1).cpu())
    top = given.float().topk(WATCHED_TOKENS)
    logits, ids = (each[:, None].repeat(copies, steps, 1).numpy() for each in top)
    return Draws(
        torch.cat(tokens, 1).numpy(), ids, logits, True, torch.finfo(dtype).eps, vocabulary
    )
