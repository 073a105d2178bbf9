"""Answer whole requests with vLLM's own stop conditions, detokenizer and grammars."""

from __future__ import annotations

from typing import Any

from ...protocol.exchanges import ApiRequest, Exchange
from ...protocol.frames import Inapplicable
from ..engines.requests import Job, refusal
from .warm_up import progress_while_writing

_BAD_REQUEST = 400


def send(llm: Any, tokenizer: Any, requests: list[ApiRequest], together: bool) -> list[Exchange]:
    if llm.llm_engine.model_config.skip_tokenizer_init:
        raise Inapplicable("with `skip_tokenizer_init`, vLLM writes no text and takes no schema")
    refused = [refusal(each, "vLLM in the worker's process", ("stream",)) for each in requests]
    jobs = [Job.of(each, tokenizer) for each, why in zip(requests, refused) if not why]
    batches = [jobs] if together else [[job] for job in jobs]
    answers = (answer for batch in batches for answer in _answers(llm, batch))
    return [why or next(answers) for why in refused]


def _answers(llm: Any, jobs: list[Job]) -> list[Exchange]:
    """vLLM refuses a whole batch for one request in it, so then each is tried alone first."""
    from vllm import exceptions

    try:
        return _generate(llm, jobs)
    except (ValueError, getattr(exceptions, "VLLMClientError", ValueError)) as error:
        if llm.llm_engine.has_unfinished_requests():  # it took them, and failed as it ran them
            raise
        if len(jobs) == 1:
            return [Exchange(jobs[0].request, _BAD_REQUEST, str(error)[:1000])]
    alone = [answer for job in jobs for answer in _answers(llm, [job])]
    taken = iter(_generate(llm, [job for job, answer in zip(jobs, alone) if not answer.error]))
    return [answer if answer.error else next(taken) for answer in alone]


def _generate(llm: Any, jobs: list[Job]) -> list[Exchange]:
    prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
    with progress_while_writing("vLLM has been compiling"):
        results = llm.generate(prompts, list(map(_settings, jobs)), use_tqdm=False) if jobs else []
    outputs = (result.outputs[0] for result in results)
    return [
        job.answered(o.text, o.finish_reason, len(o.token_ids)) for job, o in zip(jobs, outputs)
    ]


def _settings(job: Job) -> Any:
    from vllm import sampling_params

    request, grammar = job.request, {}
    if request.schema is not None:
        if not hasattr(sampling_params, "StructuredOutputsParams"):
            raise ValueError("This release of vLLM has no `structured_outputs`.")
        grammar["structured_outputs"] = sampling_params.StructuredOutputsParams(json=request.schema)
    return sampling_params.SamplingParams(
        temperature=0,
        max_tokens=request.budget,
        stop=request.stop_strings,
        logit_bias=job.bias or None,
        **grammar,
    )
