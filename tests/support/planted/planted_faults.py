"""Faults in torch, safetensors and tokenizers. None knows of transformers or of the suite."""

import ctypes
import importlib.util
import itertools
import os
import random
import signal
import sys

import torch
from torch.nn import functional

KIND = os.environ.get("PLANTED_DEVICE", "cpu")  # the kind of device that gets the fault
_KERNELS = torch.library.Library("aten", "IMPL")


def wraps(owner, name):
    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


def skew_attention(when):
    @wraps(functional, "scaled_dot_product_attention")
    def _(original, query, key, *args, **kwargs):
        return original(query * 1.2 if when(query, key) else query, key, *args, **kwargs)


def on_each_prompt(action):
    @wraps(functional, "embedding")
    def _(original, ids, *args, **kwargs):
        if ids.shape[-1] > 4:  # longer than the placement check's prompt
            action()
        return original(ids, *args, **kwargs)


def from_prompt(number):
    """Attention goes wrong from that generation on."""
    prompts = []
    on_each_prompt(lambda: prompts.append(None))
    skew_attention(lambda query, key: len(prompts) >= number)


def lost_weight():
    import safetensors

    class Forgetful:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            return self.file.__exit__(*error)

        def keys(self):
            return [key for key in self.file.keys() if "1.mlp.up_proj" not in key]  # noqa: SIM118

    wraps(safetensors, "safe_open")(lambda original, *a, **k: Forgetful(original(*a, **k)))


def card_that_is_not_used():
    """A stand-in for a CUDA card whose runtime leaves everything on the CPU."""
    torch.cuda.is_available = lambda: sys._getframe(1).f_code.co_name == "_ask"
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_name = lambda index: "Stand-in card"
    torch.nn.Module.to = lambda module, *args, **kwargs: module

    @wraps(torch.Tensor, "to")
    def _(original, tensor, *args, **kwargs):
        return tensor if args == ("cuda",) else original(tensor, *args, **kwargs)


def weights_widened():
    wraps(torch.nn.Module, "to")(lambda original, *a, **k: original(*a, **k).float())


def computes_in_bf16():
    @wraps(torch.nn.Module, "to")  # by then the device is registered
    def _(original, *args, **kwargs):
        torch.set_autocast_dtype(KIND, torch.bfloat16)
        torch.set_autocast_enabled(KIND, True)
        return original(*args, **kwargs)


def tf32_switched_on():
    torch.set_float32_matmul_precision("high")


def tokenizer_drops_emoji():
    import tokenizers

    @wraps(tokenizers.Tokenizer, "decode")
    def _(original, *args, **kwargs):
        return "".join(letter for letter in original(*args, **kwargs) if ord(letter) < 0x10000)


def decode_kernel_skewed():
    skew_attention(lambda query, key: query.shape[-2] == 1)


def overflow_at_one_step():
    @wraps(functional, "scaled_dot_product_attention")
    def _(original, query, key, *args, **kwargs):
        output = original(query, key, *args, **kwargs)
        return output * torch.inf if (query.shape[-2], key.shape[-2]) == (1, 64) else output


def coarse_argmax():
    wraps(torch, "argmax")(lambda original, scores, **kwargs: original(scores // 2, **kwargs))


def eos_unseen():
    wraps(torch, "isin")(lambda original, *a, **k: torch.zeros_like(original(*a, **k)))


def wrong_past_512():
    skew_attention(lambda query, key: key.shape[-2] > 512)


def wrong_in_long_prefill():
    skew_attention(lambda query, key: query.shape[-2] > 512)


def wrong_on_a_filled_cache():
    """More than four, as a padded batch's grouped heads decode as several queries."""
    skew_attention(lambda query, key: 4 < query.shape[-2] < key.shape[-2])


def no_kernel_for_a_filled_cache():
    @wraps(functional, "scaled_dot_product_attention")
    def _(original, query, key, *args, **kwargs):
        if 4 < query.shape[-2] < key.shape[-2]:
            raise NotImplementedError("\"fused_attention\" not implemented for 'BFloat16'")
        return original(query, key, *args, **kwargs)


def wrong_at_two_edges():
    skew_attention(lambda query, key: query.shape[-2] == 129 or len(query) == 17)


def stale_after_a_larger_shape():
    """Sizes are padded to a power of two, in buffers that keep what a larger size wrote."""
    largest = {}

    def is_stale(axis, size):
        buffer = axis, (size - 1).bit_length()
        largest[buffer] = max(size, largest.get(buffer, 0))
        return size < largest[buffer]

    skew_attention(lambda query, key: is_stale(0, len(query)) | is_stale(2, query.shape[2]))


def convolution_skewed():
    """Only the encoders of images and audio have one."""
    for name in ("conv1d", "conv2d", "conv3d"):
        wraps(functional, name)(lambda original, x, *a, **k: original(x.flip(-1), *a, **k))


def distances_doubled():
    """Of T5's relative positions, only the encoder's pass through `abs`."""
    wraps(torch, "abs")(lambda original, x: original(x) * (1 if x.is_floating_point() else 2))


def low_rank_product_lost():
    @wraps(functional, "linear")
    def _(original, inputs, weight, *args):
        return original(inputs, weight, *args) * (weight.shape[1] > 8)


def padding_attended():
    @wraps(functional, "scaled_dot_product_attention")
    def _(original, query, key, value, attn_mask=None, **kwargs):
        decoding = query.shape[-2] < key.shape[-2]
        return original(query, key, value, None if decoding else attn_mask, **kwargs)


def wrong_from_fifth_call():
    from_prompt(5)


def wrong_from_hundredth_call():
    from_prompt(100)


def sampler_slips():
    drawn = itertools.count(1)

    @wraps(torch, "multinomial")
    def _(original, chances, **kwargs):
        tokens = original(chances, **kwargs)
        for row in range(len(tokens)):
            if next(drawn) % 400 == 0:
                tokens[row] = torch.randint(chances.shape[1], ())
        return tokens


def sampler_strays_once_in_30_million_entries():
    """A kernel that races an exponential for each entry: one that is 0 wins at any probability."""
    chance = random.Random(0)

    @wraps(torch, "multinomial")
    def _(original, chances, **kwargs):
        tokens = original(chances, **kwargs)
        for row in range(len(tokens)):
            if chance.random() < chances.shape[1] / 3e7:
                tokens[row] = chance.randrange(chances.shape[1])
        return tokens


def top_k_slips_late():
    """One row of a large batch is not cut, at every eighth step."""
    calls = itertools.count(1)

    @wraps(torch, "topk")
    def _(original, scores, *args, **kwargs):
        found = original(scores, *args, **kwargs)
        if len(scores) == 32 and next(calls) % 8 == 0:
            found.values[-1] = -torch.inf
        return found


def sampler_too_keen():
    wraps(torch, "multinomial")(lambda original, chances, **kwargs: original(chances**2, **kwargs))


def seed_ignored():
    torch.manual_seed = lambda seed: None


def cache_not_reordered():
    @wraps(torch.Tensor, "index_select")
    def _(original, tensor, *args):
        return tensor if tensor.ndim == 4 else original(tensor, *args)


def log_softmax_shifted():
    wraps(functional, "log_softmax")(lambda original, *a, **k: original(*a, **k) - 0.05)


def leaks():
    kept = []
    on_each_prompt(lambda: kept.append(torch.ones(1 << 17)))


def leaks_on_the_device():
    kept = []
    on_each_prompt(lambda: kept.append(torch.ones(1 << 17).to(KIND)))


def segfaults():
    def fault(depth=50):  # Python's dump of so many frames is longer than a case's log
        if depth:
            fault(depth - 1)
        os.write(2, f"about to fault, using {os.environ.get('VENDOR_API_KEY')}\n".encode())
        os.kill(os.getpid(), signal.SIGSEGV)

    on_each_prompt(fault)


def hangs_holding_the_gil():
    def hang():
        if marker := os.environ.get("PLANTED_PID_FILE"):
            with open(marker, "w") as file:
                file.write(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)

    on_each_prompt(hang)


def lacks_an_operator():
    def fail():
        raise RuntimeError(
            "The operator 'aten::gather' is not currently implemented for this device"
        )

    on_each_prompt(fail)


def spoilt_by_an_earlier_model():
    models = []

    @wraps(torch.nn.Module, "to")
    def _(original, module, *args, **kwargs):
        models.append(None)
        return original(module, *args, **kwargs)

    skew_attention(lambda query, key: len(models) > 1)


def nan_once():
    """In the sixth generation of the first worker, and never again."""
    prompts, marker = [], os.environ["PLANTED_PID_FILE"]
    on_each_prompt(lambda: prompts.append(None))

    @wraps(functional, "scaled_dot_product_attention")
    def _(original, *args, **kwargs):
        if len(prompts) != 6 or os.path.exists(marker):
            return original(*args, **kwargs)
        open(marker, "w").close()
        return original(*args, **kwargs) * torch.nan


def device_lost_after_a_model():
    models = []

    @wraps(torch.nn.Module, "to")
    def _(original, module, *args, **kwargs):
        if models:
            raise RuntimeError("UR backend failed: UR_RESULT_ERROR_DEVICE_LOST")
        models.append(None)
        return original(module, *args, **kwargs)


def router_takes_the_third_at_a_tie():
    """A top-k kernel that compares in too few bits."""

    def coarse_topk(scores, k, dim=-1):
        if scores.shape[-1] != 8:
            return scores.topk(k, dim)
        values, experts = scores.topk(3)
        is_close = values[:, 1] - values[:, 2] < 0.003
        experts[:, 1] = torch.where(is_close, experts[:, 2], experts[:, 1])
        return torch.return_types.topk((scores.gather(1, experts[:, :2]), experts[:, :2]))

    def topk(*args, **kwargs):  # as one kernel, which a function mode sees from outside
        if torch.overrides.has_torch_function(args[:1]):
            return torch.overrides.handle_torch_function(topk, args[:1], *args, **kwargs)
        return coarse_topk(*args, **kwargs)

    torch.topk = topk


def quantised_layers_cannot_run_alone():
    @wraps(torch.nn.Linear, "forward")
    def _(original, layer, inputs):
        if inputs.ndim == 2:
            raise RuntimeError("expected a batch")
        return original(layer, inputs)


def cuts_the_connection_once():
    def cut():
        import psutil

        if not os.path.exists(marker := os.environ["PLANTED_PID_FILE"]):
            with open(marker, "w") as file:
                file.write(str(os.getpid()))
            next(each for each in psutil.Process().parents() if "sshd" in each.name()).kill()
            ctypes.PyDLL(None).sleep(600)

    on_each_prompt(cut)


def padding_attended_in_rank_one():
    if os.environ.get("RANK") == "1":
        padding_attended()


def _is_second_layer(module, seen):
    """Stacks replace the layers' class, and keep these words in its name."""
    if "DecoderLayer" not in type(module).__name__:
        return False
    return seen.setdefault(id(module), len(seen)) % 2 == 1


def layer_skipped():
    seen = {}

    @wraps(torch.nn.Module, "__call__")
    def _(original, module, *args, **kwargs):
        if not _is_second_layer(module, seen):
            return original(module, *args, **kwargs)
        hidden = (args[0] if args else kwargs["hidden_states"]).clone()  # some add to it in place
        output = original(module, *args, **kwargs)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def scales_doubled():
    """The matrix is doubled on its way in, so every quantiser stores twice its scales."""

    @wraps(torch.nn.Module, "train")
    def _(original, model, *args):
        for name, weight in model.named_parameters():
            if name == "model.layers.1.mlp.down_proj.weight" and not vars(model).get("doubled"):
                weight.data, model.doubled = weight.data * 2, True
        return original(model, *args)


def stored_scales_misread():
    """One matrix comes out a quarter too large, which is less than GPTQ may move a row."""

    @wraps(torch.nn.Module, "train")
    def _(original, model, *args):
        layer = dict(model.named_modules()).get("model.layers.0.mlp.down_proj")
        if layer is not None and not vars(layer).get("misread"):
            layer.misread = True
            layer.register_forward_hook(lambda layer, inputs, output: output * 1.25)
        return original(model, *args)


def _shifted(inputs):
    is_a_step = getattr(inputs.get("input_ids"), "shape", (0,))[-1] == 1
    return {**inputs, "position_ids": inputs["position_ids"] + 1} if is_a_step else inputs


def position_off_by_one():
    if importlib.util.find_spec("openvino") and importlib.util.find_spec("optimum"):
        import openvino

        @wraps(openvino.InferRequest, "start_async")
        def _(original, request, inputs, **kwargs):
            return original(request, _shifted(inputs), **kwargs)

    @wraps(torch.nn.Module, "__call__")
    def _(original, module, *args, **kwargs):
        is_outermost = "/generation/" in sys._getframe(2).f_code.co_filename
        return original(module, *args, **(_shifted(kwargs) if is_outermost else kwargs))


def onnx_position_off_by_one():
    import onnxruntime

    @wraps(onnxruntime.InferenceSession, "run")
    def _(original, session, names, inputs, *args):
        return original(session, names, _shifted(inputs), *args)


def mlx_position_off_by_one():
    import mlx.core as mx

    @wraps(mx.fast, "rope")
    def _(original, x, *args, offset, **kwargs):
        return original(x, *args, offset=offset + (x.shape[-2] == 1), **kwargs)


def in_one_module(change):
    """`change(output)` replaces what the module that PLANTED_MODULE names gives."""

    @wraps(torch.nn.Module, "to")
    def _(original, model, *args, **kwargs):
        if module := dict(model.named_modules()).get(os.environ["PLANTED_MODULE"]):
            wraps(module, "forward")(lambda forward, *a, **k: change(forward(*a, **k)))
        return original(model, *args, **kwargs)


def module_skewed_in_decoding():
    in_one_module(lambda output: output * 1.3 if output.shape[1] == 1 else output)


def module_overflows_at_the_first_position():
    """As where a model parks its largest activations."""

    def overflow(output):
        if output.shape[1] > 1:
            output[:, 0] = torch.inf
        return output

    in_one_module(overflow)


def module_a_little_high():
    in_one_module(lambda output: output * 1.01)


def kernel(name):
    """Replace the device's kernel below the dispatcher."""
    key = KIND.upper() if KIND in ("cpu", "cuda", "xpu", "mps", "hpu") else "PrivateUse1"
    return lambda replacement: _KERNELS.impl(name, replacement, key)


def product(left, right):
    return torch.addmm(left.new_zeros(()), left, right)


def single_rows_a_little_high():
    @kernel("mm")
    def _(left, right):
        if left.dtype != torch.bfloat16 or len(left) > 1:
            return product(left, right)
        return (product(left.float(), right.float()) * 1.003).bfloat16()


def products_in_tf32():
    @kernel("mm")
    def _(*pair):
        if pair[0].dtype == torch.float32:
            pair = [(each.view(torch.int32) & -8192).view(torch.float32) for each in pair]
        return product(*pair)


def module_segfaults():
    in_one_module(lambda output: os.kill(os.getpid(), signal.SIGSEGV))


def one_layer_left_in_float():
    from torchao import quantization

    @wraps(quantization, "quantize_")
    def _(original, model, config):
        def is_chosen(module, name):
            return isinstance(module, torch.nn.Linear) and name != "model.layers.0.mlp.up_proj"

        return original(model, config, is_chosen)
