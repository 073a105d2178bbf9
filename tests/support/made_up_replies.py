"""Free replies of a made-up engine, with the truth and a control along them, in numpy alone."""

from dataclasses import replace

import numpy as np

from conformance.oracle.free_paths import FreePath
from conformance.oracle.trace import Expected
from conformance.worker.protocol.decoding import Trace
from conformance.worker.protocol.replies import FreeReply, TopScores

VOCABULARY, WATCHED = 200, 64
HALF, Q4 = 0.01, 0.12  # about a control's median error, in fp16 and in 4 bits


def greedy(logits, tokens):
    return int(logits.argmax())


def made_up(wanted, rng, noise=HALF, choose=greedy, unevenness=0.4):
    """`choose(logits, earlier tokens)` gets scores whose error has the size of the control's."""
    steps = wanted.steps
    slopes = rng.uniform(1.2, 4.0, (steps, 1))  # from an open choice to a sure one
    ranked = 20 - slopes * np.log(np.arange(1, VOCABULARY + 1)) + rng.normal(0, 0.7, (steps, 1))
    ranked += rng.normal(0, 0.5, ranked.shape)
    # A few tokens are often likely, as in a language, so that a penalty has something to act on.
    order = np.argsort(np.log(np.arange(1, VOCABULARY + 1)) - rng.gumbel(size=ranked.shape), 1)
    truth = np.take_along_axis(ranked, np.argsort(order, 1), 1)
    sizes = noise * rng.lognormal(0, unevenness, (steps, 1))
    control, device = (truth + sizes * rng.normal(size=truth.shape) for _ in range(2))
    tokens = []
    for logits in device:
        tokens.append(choose(logits, tokens))
    watched = np.argsort(-truth, 1)[:, :WATCHED]
    is_missing = ~(watched == np.c_[tokens]).any(1)
    watched[is_missing, -1] = np.array(tokens)[is_missing]
    path = Expected("a reply", wanted.prompt, tokens, watched, _trace(truth, watched))
    path = replace(path, is_given=True, dtype="fp16", control=_trace(control, watched))
    ids = np.argsort(-device, 1)[:, : wanted.scores]
    logprobs = np.take_along_axis(device - np.logaddexp.reduce(device, 1, keepdims=True), ids, 1)
    return FreePath(wanted, FreeReply(tokens, TopScores(ids, logprobs) if ids.size else None), path)


def _trace(logits, watched):
    rest, none = logits.copy(), np.zeros(len(logits), int)
    np.put_along_axis(rest, watched, -np.inf, 1)
    top = np.take_along_axis(logits, watched, 1)
    return Trace(top, np.logaddexp.reduce(rest, 1), logits.argmax(1), none, none)
