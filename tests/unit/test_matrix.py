import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance.matrix.layers import MAX_DEPTH, MatrixError, shipped_names
from conformance.matrix.read import read_matrix
from tests.support.running import CPU, MINI

BASE = MINI + CPU


@pytest.fixture
def read(tmp_path):
    def read(text, environment=None, **others):
        for name, content in {"m": text, **others}.items():
            file = tmp_path / f"{name.replace('__', '/')}.toml"
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_matrix("m.toml", tmp_path, environment or {})

    return read


def first_cell(matrix):
    return next(iter(matrix.cells.values()))


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_matrices_are_valid(name, tmp_path):
    assert read_matrix(name, tmp_path, {}).cells


def test_default_leaves_nothing_out_on_an_accelerator(tmp_path):
    matrix = read_matrix("default", tmp_path, {})
    targets = matrix.document.targets
    stock = [name for name, target in targets.items() if target.stack == "torch"]
    assert stock == ["cpu", "cuda", "xpu", "mps", "hpu"]
    cells = matrix.cells.values()
    on_a_cpu = [c.id for c in cells if (c.id.model, c.target.kind) == ("smollm2", "cpu")]
    rules = matrix.document.exclude
    assert [cell.id for cell in cells if any(r in rules for r in cell.exclusions)] == on_a_cpu
    assert len(on_a_cpu) == 15


@pytest.mark.parametrize(
    ("model", "target", "expected"),
    [
        ("", "", ["fp32"]),
        ('dtypes = ["bf16"]', "", ["bf16"]),
        ("", 'dtypes = ["fp16"]', ["fp16"]),
        ('dtypes = ["bf16", "fp16"]', 'dtypes = ["fp16", "fp32"]', ["fp16"]),
    ],
)
def test_dtypes_intersect(read, model, target, expected):
    matrix = read('dtypes = ["fp32"]' + MINI + model + CPU + target)
    assert [cell.id.dtype for cell in matrix.cells.values()] == expected


CLEAN = 'dtypes = ["fp16"]\nchecks = ["decode"]\n' + BASE + 'env = { A = "1" }\n'


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n  "),
        *(CLEAN.replace("fp16", name) for name in ("float16", "FP16", "torch.float16", " half ")),
        CLEAN.replace('["fp16"]', '"fp16"'),
        CLEAN.replace('["fp16"]', '["fp16", "float16"]'),
        CLEAN.replace('"decode"', '"Decode"').replace('"cpu"', '"CPU"').replace("llama", "Llama"),
        CLEAN.replace("dtypes", "DTypes").replace("[models", "[Models").replace("device", "Device"),
        CLEAN.replace('"1"', "1"),
    ],
)
def test_a_file_as_people_type_it_means_the_same(read, typed):
    assert read(typed).document == read(CLEAN).document


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("timeot = 5" + BASE, "m.toml: timeot: unknown key; did you mean 'timeout'?"),
        (
            MINI + '[targets.a]\ndevise = "cpu"',
            "targets.a.devise: unknown key; did you mean 'device'",
        ),
        (BASE + "reference = { pyton = 'x' }", "did you mean 'python'"),
        (BASE + "checks = ['load']", "move it to the top"),
        ('dtypes = ["fp61"]' + BASE, "dtypes[1]: unknown dtype 'fp61'; did you mean 'fp16'?"),
        ('checks = ["decod"]' + BASE, "did you mean 'decode'"),
        ("checks = []" + BASE, "checks: is empty"),
        (BASE + 'stack = "torhc"', "did you mean 'torch'"),
        (BASE + "options = { mode = 'lazy' }", "has no option 'mode'"),
        (MINI + '[targets.a]\ndevice = "cdua:0"', "did you mean 'cuda'"),
        (MINI + '[targets.a]\ndevice = "xpu:one"', "no card number"),
        ("timeout = 0" + BASE, "timeout: must be greater than 0"),
        ("timeout = nan" + BASE, "timeout: must be"),
        ('timeout = "60"' + BASE, "must be a number"),
        ("format = 2" + BASE, "upgrade llm-conformance"),
        (MINI, "targets: is missing"),
        ("[models.a]" + CPU, "either `source`"),
        ("[models.qwen2.5]\nsource = 'a/b'" + CPU, '[models."qwen2.5"]'),
        ('[models."a b"]\nsource = "a/b"' + CPU, "rename it"),
        ("[models.a]\nsource = 'a/b'\nconfig = { x = 1 }" + CPU, "add `miniature = true`"),
        (MINI + "load = { torch_dtype = 'float16' }" + CPU, "set by the cell"),
        (MINI + "dtypes = ['fp32']" + CPU + "dtypes = ['bf16']", "no model shares a dtype"),
        (BASE + MINI.replace("mini", "Mini"), "would both be called"),
        (BASE + "Device = 'cuda'", "two spellings"),
        (BASE + "python = '${NOPE}/python'", "targets.cpu.python: NOPE is not set"),
        (BASE + "python = '${A:-${B}}'", "not nested"),
        (BASE + "[[exclude]]\ndtype = 'bf61'", "exclude[1].dtype"),
        (BASE + "[[exclude]]\nreason = 'why'", "exclude everything"),
        (BASE + "[exclude]\nmodel = 'a'", "double brackets"),
        ("extends = ['gone.toml']", "extends: 'gone.toml' is neither"),
        ("extends = ['m.toml']", "m.toml -> m.toml is a cycle"),
        ("lab = ", "not valid TOML"),
        (BASE + 'python = "C:\\Python"', "single quotes"),
        (BASE.encode("utf-16"), "save it as UTF-8"),
        pytest.param("#" * (1 << 20) + "\n", "limit is 1 MiB", id="size"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nesting"),
        pytest.param(
            "".join(
                f"models.m{n}.source = 'a/b'\ntargets.t{n}.device = 'cpu'\n" for n in range(99)
            ),
            "limit is 100,000 cases",
            id="cases",
        ),
    ],
)
def test_a_mistake_is_named(read, text, words):
    with pytest.raises(MatrixError) as error:
        read(text)
    assert words in str(error.value)
    assert "\n" not in str(error.value)


def test_extends_merges_tables_replaces_lists_and_appends_rules(read, tmp_path):
    base = 'dtypes = ["fp32", "bf16"]\n[models.a]\nsource = "./a"' + CPU
    base += 'env = { A = "1", B = "${UNSET}" }\n[[exclude]]\ncheck = "chat"\nreason = "base"\n'
    child = 'extends = ["sub/base.toml"]\ndtypes = ["fp16"]\ntargets.cpu.env.B = "2"\n'
    child += '[[exclude]]\nmodel = "A*"\ndtype = "float16"\ncheck = "b*"\nreason = "child"\n'
    (cell,) = read(child, sub__base=base).cells.values()
    assert cell.id.dtype == "fp16"
    assert cell.target.env == {"A": "1", "B": "2"}
    assert cell.model.source == str(tmp_path / "sub" / "a")
    assert [cell.why_excluded(check) for check in ("chat", "beam", "load")] == [
        "base",
        "child",
        None,
    ]


def test_a_rule_with_an_empty_reason_still_excludes(read):
    assert first_cell(read(BASE + "[[exclude]]\nmodel = 'mini'\nreason = ''")).why_excluded("load")


def test_a_mistake_in_a_base_names_that_file(read):
    with pytest.raises(MatrixError, match=r"base\.toml: models\.mini\.revison"):
        read("extends = 'base.toml'\nmodels.mini.timeout = 5" + CPU, base=MINI + "revison = 'x'")


def test_a_shared_base_is_laid_down_once(read):
    left, right = "extends = ['base.toml']\ntimeout = 7", "extends = ['base.toml']"
    matrix = read(
        "extends = ['left.toml', 'right.toml']", left=left, right=right, base="timeout = 1" + BASE
    )
    assert matrix.document.timeout == 7


def test_extends_has_a_depth_limit_and_refuses_cycles(read):
    chain = {f"f{n}": f"extends = ['f{n + 1}.toml']" for n in range(MAX_DEPTH)}
    chain[f"f{MAX_DEPTH}"] = BASE
    assert read("extends = ['f1.toml']", **chain).cells
    with pytest.raises(MatrixError, match="limit is 8 levels"):
        read("extends = ['f0.toml']", **chain)
    with pytest.raises(MatrixError, match=r"a\.toml -> b\.toml -> a\.toml is a cycle"):
        read("extends = ['a.toml']", a="extends = ['b.toml']", b="extends = ['./a.toml']")


def test_variables_expand_once(read):
    env = (
        "env = { A = '${SET}', B = '${UNSET:-x}', C = '$$${SET}', D = '$HOME', E = '${EMPTY:-e}' }"
    )
    cell = first_cell(read(BASE + env, {"SET": "${B}", "EMPTY": ""}))
    assert cell.target.env == {"A": "${B}", "B": "x", "C": "$${B}", "D": "$HOME", "E": "e"}


def test_a_source_is_a_hub_id_unless_it_is_or_looks_like_a_folder(read, tmp_path):
    (tmp_path / "here" / "model").mkdir(parents=True)
    sources = ["lab/model", "here/model", "./gone", "a/b/c"]
    matrix = read("".join(f"models.m{n}.source = '{s}'\n" for n, s in enumerate(sources)) + CPU)
    assert [model.source for model in matrix.document.models.values()] == [
        "lab/model",
        *(str(tmp_path / name) for name in ("here/model", "gone", "a/b/c")),
    ]


def test_the_models_reference_wins_and_the_longer_timeout_holds(read):
    model = "[models.a]\nsource = 'a/b'\ntimeout = 5\nreference = { python = 'py-a', env.X = '1' }"
    target = (
        "timeout = 9\nreference = { python = 'py-b', source = 'c/d', env = { X = '2', Y = '3' } }"
    )
    cell = first_cell(read(model + CPU + target))
    assert (cell.reference.python, cell.reference.source) == ("py-a", "c/d")
    assert cell.reference.env == {"X": "1", "Y": "3"}
    assert (cell.timeout, cell.reference_timeout) == (9, 5)


KEYS = [
    *("format", "extends", "lab", "dtypes", "timeout", "lengths", "exclude", "models", "targets"),
    *(f"models.a.{key}" for key in ("source", "config", "load", "reference", "reference.env")),
    *(f"targets.t.{key}" for key in ("device", "env", "env.PYTHONPATH", "python", "options")),
]
VALUES = [
    "1",
    "-1.5",
    "true",
    "''",
    "'~x/${'",
    '"\\u0000"',
    "[]",
    "[1]",
    "[[]]",
    "[{}]",
    "{}",
    "1979-05-27",
]


@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3))
def test_any_value_anywhere_is_read_or_refused_in_words(tmp_path_factory, values):
    lines = {"models.a.source": "'a/b'", "targets.t.device": "'cpu'", **values}
    file = tmp_path_factory.getbasetemp() / "any.toml"
    file.write_text("".join(f"{key} = {value}\n" for key, value in lines.items()))
    with contextlib.suppress(MatrixError):
        assert read_matrix(str(file), file.parent, {}).cells
