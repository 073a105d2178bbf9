"""A checkpoint to load by hand, and a picture of all that `conformance.check` must leave alone."""

import copy
import faulthandler
import gc
import logging
import os
import random
import shutil
import signal
import sys
import threading
import warnings
from functools import cache

import numpy as np
import psutil
import torch
import transformers

from tests.support.checkpoints import small_checkpoint


@cache
def checkpoint_in(base):
    """One for all tests, so that they share its references. Its tokenizer is beside its weights."""
    files = small_checkpoint(base / "mini", num_key_value_heads=2, attention_dropout=0.5)
    shutil.copytree(files.tokenizer, files.folder, dirs_exist_ok=True)
    return base / "mini"


def load(folder, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments)


def verdicts(report):
    return {case.check: case.verdict.value for case in report.cases}


def case_of(report, check):
    (case,) = (case for case in report.cases if case.check == check)
    return case


def state_of(model):
    def of_module(module):
        tables = {k: list(v) for k, v in vars(module).items() if isinstance(v, dict)}
        return {name: id(value) for name, value in vars(module).items()}, tables

    loggers = ("", "transformers", "torch", "huggingface_hub")
    numpy_state = np.random.get_state()
    return {
        "modules": {name: of_module(module) for name, module in model.named_modules()},
        "tensors": {
            name: (tensor.data_ptr(), tensor.dtype, tensor.requires_grad, tensor.tolist())
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        },
        "config": copy.deepcopy(vars(model.config)),
        "generation": copy.deepcopy(vars(model.generation_config)),
        "random": (random.getstate(), numpy_state[1].tolist(), numpy_state[2:]),
        "torch's random": (torch.get_rng_state().tolist(), torch.initial_seed()),
        "switches": (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.is_warn_always_enabled(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            torch.multinomial,
        ),
        "logging": [
            (logging.getLogger(n).level, logging.getLogger(n).handlers[:]) for n in loggers
        ],
        "warnings": (warnings.filters[:], warnings.showwarning),
        "folder": (os.getcwd(), sorted(os.listdir())),
        "variables": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "streams": (sys.stdin, sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "interpreter": (sys.path[:], gc.get_freeze_count(), faulthandler.is_enabled()),
        "threads": threading.enumerate(),
        "children": psutil.Process().children(recursive=True),
    }


def changes(before, after):
    return [name for name in before if before[name] != after[name]]
