"""What each fault of planted/planted_faults.py must turn red, here and on an accelerator."""

# fault: (the target's settings, the red checks with their causes and words, the green checks)
FAULTS = {
    "lost_weight": ({}, {"load": ("missing-weights", "up_proj")}, []),
    "card_that_is_not_used": (
        {"device": "cuda"},
        {"placement": ("fallback", "on cpu, not on cuda"), "decode": ("fallback", "not on cuda")},
        ["load"],
    ),
    "weights_widened": ({"dtype": "bf16"}, {"placement": ("fallback", "weights are in fp32")}, []),
    "computes_in_bf16": ({}, {"placement": ("fallback", "outputs are in bf16")}, []),
    "tokenizer_drops_emoji": ({}, {"tokenizer": ("tokenizer-contract", "emoji")}, ["decode"]),
    "decode_kernel_skewed": (
        {"dtype": "bf16"},
        {"decode": ("mismatch", "logit error"), "chat": ("mismatch", "chat turn 1")},
        ["placement"],
    ),
    "overflow_at_one_step": ({"dtype": "fp16"}, {"decode": ("non-finite", "NaN")}, []),
    "coarse_argmax": ({}, {"generate": ("mismatch", "prefers its choice")}, ["decode"]),
    "eos_unseen": ({}, {"generate": ("mismatch", "after EOS")}, []),
    "wrong_past_512": ({"dtype": "bf16"}, {"long": ("mismatch", "across 512")}, ["decode"]),
    "wrong_in_long_prefill": ({}, {"long": ("mismatch", "a prompt of 552")}, []),
    "padding_attended": ({"dtype": "bf16"}, {"batch": ("mismatch", "pads")}, ["decode"]),
    "wrong_from_fifth_call": ({}, {"repeat": ("mismatch", "call 5 of 9")}, []),
    "wrong_on_a_filled_cache": ({"dtype": "bf16"}, {"cache": ("mismatch", "times the")}, []),
    "no_kernel_for_a_filled_cache": (
        {"dtype": "bf16"},
        {"cache": ("unsupported-dtype", "raised NotImplementedError")},
        [],
    ),
    "wrong_at_two_edges": (
        {"dtype": "bf16"},
        {"shapes": ("mismatch", "Wrong at prompt length 129 and at batch size 17.")},
        [],
    ),
    "stale_after_a_larger_shape": (
        {"dtype": "bf16"},
        {"shapes": ("mismatch", "129 (going down) and at batch size 7 (going down)")},
        [],
    ),
    "top_k_slips_late": ({}, {"sample": ("mismatch", "outside the allowed set")}, []),
    "sampler_slips": ({}, {"sample": ("mismatch", "outside the allowed set")}, []),
    "sampler_strays_once_in_30_million_entries": (
        {},
        {"sample": ("mismatch", "a vocabulary of 151,936")},
        [],
    ),
    "sampler_too_keen": ({}, {"sample": ("mismatch", "their distribution")}, []),
    "seed_ignored": ({}, {"sample": ("mismatch", "same seed")}, []),
    "cache_not_reordered": ({"dtype": "bf16"}, {"beam": ("mismatch", "beam")}, ["decode"]),
    "log_softmax_shifted": ({}, {"beam": ("mismatch", "the reference gives")}, []),
    "single_rows_a_little_high": (
        {"dtype": "bf16"},
        {"operators": ("mismatch", "% high")},
        ["decode"],
    ),
    "module_a_little_high": (
        {"dtype": "bf16", "module": "model.layers.1.mlp"},
        {"layers": ("mismatch", "model.layers.1.mlp is ")},
        ["decode", "operators"],
    ),
    "leaks": ({}, {"soak": ("leak", "Host memory")}, []),
    "wrong_from_hundredth_call": ({}, {"soak": ("mismatch", "generation 98")}, []),
}
