"""Answer whole requests with mlx-lm's own end tokens and detokenizer."""

from __future__ import annotations

from typing import Any

from ...protocol.exchanges import ApiRequest, Exchange
from ..engines.requests import Job, refusal

_ONLY_IN_ITS_SERVER = ("stream", "stop", "response_format")
_USUAL_BUDGET = 256  # as mlx-lm's


def answer(model: Any, tokenizer: Any, own_tokenizer: Any, request: ApiRequest) -> Exchange:
    from mlx_lm.generate import stream_generate
    from mlx_lm.sample_utils import make_logits_processors

    if refused := refusal(request, "mlx-lm's `stream_generate`", _ONLY_IN_ITS_SERVER):
        return refused
    job = Job.of(request, tokenizer)
    parts = list(
        stream_generate(
            model,
            own_tokenizer,
            job.prompt,
            max_tokens=request.budget or _USUAL_BUDGET,
            logits_processors=make_logits_processors(logit_bias=job.bias),
        )
    )
    text = "".join(part.text for part in parts)
    return job.answered(text, parts[-1].finish_reason, parts[-1].generation_tokens)
