"""Each stack's folder has its lines for a bug report, and they render as Python."""

import ast
from types import SimpleNamespace

import pytest

from conformance.explain.script_header import limit_values, stack_template
from conformance.matrix.stacks import OWN, OWN_STACK_DECLARATION, STACKS
from conformance.worker.protocol.quantisation import Scheme

VALUES = {
    **dict.fromkeys(("source", "folder", "text", "auto_class"), "some"),
    **dict.fromkeys(("cards", "calls", "pads", "window", "budget", "limit"), 1),
    **dict.fromkeys(("prompt", "forced"), (1, 2)),
    **{key: {} for key in ("quantization", "settings", "asking")},
    "stack": "./mine.py:Stack",
    "dtype": "float32",
    "compute": "fp32",
    "bits": 8,
    "trust": "",
    "trust_remote_code": False,
    "load_arguments": "",
    "use_cache": True,
    "method": "forced",
}


def rendered(name, dtype, **more):
    stack = STACKS.get(name, OWN_STACK_DECLARATION)
    given = {"url": "http://localhost/v1"} if stack.is_remote else {}
    kind = (*stack.kinds, "cpu")[0]
    return stack_template(name).render(
        VALUES,
        options=stack.options.model_validate(given).model_dump(),
        device=kind,
        kind=kind,
        plain_dtype=dtype,
        scheme=Scheme(dtype, 32, True, None, "fp32", None, False) if "int" in dtype else None,
        **more,
    )


def imported_by(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= {getattr(node, "module", None) or each.name for each in node.names}
    return {name.partition(".")[0] for name in found}


@pytest.mark.parametrize("name", [*STACKS, OWN])
def test_a_script_is_python_and_imports_its_own_stack_alone(name):
    stack = STACKS.get(name, OWN_STACK_DECLARATION)
    vendors = {module for each in STACKS.values() for module in each.modules}
    dtype = stack.dtypes[0]
    for more in ({}, {"evidence": "logits", "expected": {0: [0.5]}}):
        if more and name == "chatglm-cpp":  # it shows no scores
            more = {"evidence": "tokens", "expected": [5]}
        used = imported_by(rendered(name, dtype, **more)) & vendors
        assert used <= set(stack.modules) and bool(used) == bool(stack.modules)


@pytest.mark.parametrize(
    ("merged", "ending"), [(True, "merge_and_unload"), (False, "get_base_model")]
)
def test_a_script_puts_the_adapter_on_the_model(merged, ending):
    adapter = SimpleNamespace(source="lab/lora", revision=None, merged=merged)
    source = rendered("torch", "fp32", adapter=adapter)
    assert "peft" in imported_by(source)
    (line,) = [line for line in source.splitlines() if "'lab/lora'" in line]
    assert line.startswith("model = peft.") and line.endswith(f".{ending}().eval().to(DEVICE)")


@pytest.mark.parametrize(
    ("twice_the_rounding", "line"),
    [
        (0.0, "LIMIT = 0.0001  # the least that is ever allowed"),
        (0.02, "LIMIT = 0.02  # twice the error that rounding alone causes"),
    ],
)
def test_a_script_says_where_its_limit_comes_from(twice_the_rounding, line):
    values = limit_values(twice_the_rounding, floor=1e-4)
    assert line in rendered("torch", "fp32", expected=[[0.5]], **values)
    assert line in rendered("vllm", "fp32", evidence="logits", expected={0: [0.5]}, **values)
