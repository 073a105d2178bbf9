"""A setting is published only if it is plainly harmless. All credentials here are made up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance.cli import main
from conformance.execution.record.header import new_header
from conformance.explain.script_header import ScriptHeader, script_template
from conformance.matrix.read import read_matrix
from conformance.results.case import CaseId
from conformance.results.explanations import read_explanations, read_script, write_explanation
from conformance.results.secrets.harmless import Place, published
from conformance.results.secrets.scrubber import Scrubber
from conformance.worker.protocol.software import ProbeReport
from tests.support.run_folders import case, explanation, write_run
from tests.support.running import MINI

TARGET = MINI + '[targets.t]\ndevice = "cpu"\n'
# A name, its value, and the part that a log may repeat alone.
CREDENTIALS = [
    ("MIRROR", "https://host/models?access_token=madeupword", "madeupword"),
    ("EXTRA", "Authorization: Bearer madeupword", "madeupword"),
    ("Authorization", "Basic bWU6bWFkZS11cA==", "bWU6bWFkZS11cA"),
    ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=lab,api-key=madeupword", "madeupword"),
    ("SERVER_ARGS", "--port 80 --api-key madeupword", "madeupword"),
    ("VLLM_SERVE_FLAGS", "--api-key=madeupword", "madeupword"),
    ("GITHUB_PAT", "madeupword", "madeupword"),
    ("SSH_PASSPHRASE", "made up horse staple", "made up horse staple"),
    ("REG_CREDENTIALS", "robot:madeupword", "madeupword"),
    ("CARD_PIN", "480213", "480213"),
    ("UNHEARD_OF", "m4de-up-v4lue", "m4de-up-v4lue"),
    ("UNHEARD_OF", "open-sesame", "open-sesame"),
    ("UNHEARD_OF", "90817263544536", "90817263544536"),
    ("UNHEARD_OF", "/mAdEuPxQz9Kw/Lp3VbN7sTy", "mAdEuPxQz9Kw"),
    ("NOTIFY", "https://hooks.invalid/services/T01/madeup42", "madeup42"),
    ("REPORT_TO", "https://madeup42@errors.invalid/1", "madeup42"),
    ("HF_ENDPOINT", "https://hub.invalid/?sig=made%2Fup", "made/up"),
]


def read(folder, text, **environment):
    (folder / "m.toml").write_text(text)
    (folder / "mine.py").write_text("class Stack: ...\n")
    return read_matrix("m.toml", folder, environment)


def header_of(matrix):
    planned = [CaseId(**cell.id._asdict(), check="load") for cell in matrix.cells.values()]
    return new_header(matrix, planned, {})


@pytest.mark.parametrize(("name", "value", "part"), CREDENTIALS)
@pytest.mark.parametrize(
    "place",
    [
        "[targets.t.env]",
        "[targets.t.reference.env]",
        "[models.mini.load]",
        'stack = "./mine.py:Stack"\n[targets.t.options]',
        'stack = "vllm"\n[targets.t.options.engine]',
    ],
)
def test_a_credential_is_neither_recorded_nor_repeated(tmp_path, place, name, value, part):
    expanding = () if "load" in place else ("${FROM}", f"${{UNSET:-{value}}}")
    for written in (value, *expanding):
        matrix = read(tmp_path, f'{TARGET}{place}\n{name} = "{written}"', FROM=value)
        assert part not in header_of(matrix).model_dump_json()
        assert part not in matrix.scrubber.text(f"refused {value}; tried {part}.")


@pytest.mark.parametrize(
    "value", ['["--api-key", "480213"]', "{ token = [480213] }", "{ pin = 480213 }"]
)
def test_a_list_or_a_number_is_hidden_too(tmp_path, value):
    matrix = read(tmp_path, f'{TARGET}stack = "./mine.py:Stack"\noptions.more = {value}')
    assert "480213" not in header_of(matrix).model_dump_json(exclude={"started", "run_id"})
    assert matrix.scrubber.text("sent 480213, not 14802130") == "sent ***, not 14802130"


@pytest.mark.parametrize(
    ("place", "table"),
    [
        (Place.ENV, {"PT_HPU_LAZY_MODE": "0", "CUDA_VISIBLE_DEVICES": "0,1", "ANY": "ON"}),
        (Place.ENV, {"ONEAPI_DEVICE_SELECTOR": "level_zero:*", "CACHE_DTYPE": "u8"}),
        (Place.ENV, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "PIN_MEMORY": "1"}),
        (Place.ENV, {"XLA_FLAGS": "--xla_dump_to=/tmp/x --xla_cpu_enable_fast_math=false"}),
        (Place.ENV, {"PYTHONPATH": "lib:${ROOT}/more", "SDK": "/opt/sdk-1.2", "W": "C:\\sdk"}),
        (Place.ENV, {"HF_TOKEN": "${VAULT}", "THREADS": "${N:-8}", "PROXY": "http://proxy:3128"}),
        (
            Place.OPTIONS,
            {"url": "http://gpu1:8000/v1", "model": "meta/Llama-3.1-8B-Instruct"},
        ),
        (Place.OPTIONS, {"engine": {"max_model_len": 131072, "kv_cache_dtype": "fp8_e5m2"}}),
        (Place.OPTIONS, {"properties": {"PERFORMANCE_HINT": "LATENCY"}, "compile": True}),
        (Place.OWN_OPTIONS, {"sizes": [1, 2], "share": 0.9, "level": "debug"}),
    ],
)
def test_harmless_values_are_published(place, table):
    assert Scrubber([], [(table, place)]).table(table, place) == table


def test_a_hidden_word_is_blanked_only_after_its_name(tmp_path):
    env = 'env = { STAGE = "decode", CARD = "A100", KERNEL = "flash_attention", SITE = "haifa-2" }'
    matrix = read(tmp_path, f'lab = "haifa-2"\n{TARGET}{env}', PWD="/work/here", A_TOKEN="code")
    sentence = "decode on an A100 of haifa-2 lacks flash_attention in /work/here"
    assert set(header_of(matrix).targets["t"].env.values()) == {"***"}
    assert matrix.scrubber.text(sentence) == sentence
    assert matrix.scrubber.text("STAGE=decode {'CARD': 'A100'}") == "STAGE=*** {'CARD': '***'}"


@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj", "aten::addmm"])
def test_a_hidden_name_of_a_module_or_an_operator_stays_in_messages(name):
    assert Scrubber([], [({"WATCH": name}, Place.ENV)]).text(f"in {name}") == f"in {name}"


def test_a_folder_with_a_random_name_stays_in_paths(tmp_path):
    (folder := tmp_path / "tmp8x2k1j9z").mkdir()
    matrix = read(folder, f"{TARGET}env = {{ PYTHONPATH = 'my lib', OUT = '{folder}/out' }}")
    assert header_of(matrix).matrix_file == str(folder / "m.toml")
    assert matrix.scrubber.text(frame := f"{folder}/my lib/kernel.py:3") == frame


def test_launchers_sources_and_the_shell(tmp_path):
    matrix = read(
        tmp_path,
        f'{TARGET}launcher = ["via", "--token", "firstword", "-e", "DB_PASS=secondword", "rack-07"]'
        '\n[models.far]\nsource = "https://host/m?X-Amz-Signature=thirdword&odd=fourthword"',
        GITLAB_PAT="fifthword",
    )
    said = matrix.scrubber.text("firstword secondword thirdword fifthword on rack-07")
    assert said == "*** *** *** *** on rack-07"
    assert header_of(matrix).models["far"].source == "https://host/m?***"
    assert "fourthword" not in matrix.scrubber.text(matrix.document.models["far"].source)


def test_text_gives_away_no_credential_that_is_in_no_setting():
    text = "GET /m?page=2&access_token=madeup failed; Bearer m4de.up-t0ken; Basic authentication"
    hidden = "GET /m?page=2&access_token=*** failed; Bearer ***; Basic authentication"
    assert Scrubber([]).text(text) == hidden


_LEAVES = st.text("ab1/:@*$={}- ", max_size=12) | st.integers() | st.booleans()
_NAMES = st.sampled_from(["a", "token", "mode", "PYTHONPATH"])
_VALUES = st.recursive(_LEAVES, lambda x: st.lists(x, max_size=3) | st.dictionaries(_NAMES, x))


@given(st.dictionaries(_NAMES, _VALUES), st.sampled_from(Place))
def test_what_is_published_reads_back_the_same(table, place):
    once = published(table, place)
    assert published(once, place) == once


@pytest.mark.parametrize("piece", ["a", "/a", "1,", "a:", " --a", "?a=", "${", "Bearer ", "a_"])
def test_a_long_value_is_read(piece):
    value = piece * 5_000 + "!"
    scrubber = Scrubber([], [({"XLA_FLAGS": value}, Place.ENV)])
    assert scrubber.text(f"<{value}>") == "<***>"


def test_a_script_names_each_hidden_value_and_reads_it_from_there(tmp_path):
    matrix = read(
        tmp_path,
        f'{TARGET}stack = "./mine.py:Stack"\nenv = {{ GITHUB_PAT = "madeup1", N = "4" }}\n'
        'options = { size = 2, login = "madeup2", more = { args = ["-k", "madeup3"] } }',
    )
    header = ScriptHeader(next(iter(matrix.cells.values())), matrix, ProbeReport(), [], "a.py")
    source = '{% include "header.py.jinja" %}print(json.dumps({{ options | py }}))'
    template = script_template("header").environment.from_string(source)
    values = {"options": header.settings.options, "reads_settings": True}
    script = header.render(template, values, "a", "b")
    assert "madeup" not in script
    variables = "GITHUB_PAT='***' N=4 OPTION_LOGIN='***' OPTION_MORE_ARGS='***'"
    assert f"# Run with: {variables} python a.py\n" in script
    printed = []
    with pytest.MonkeyPatch.context() as patch:
        for name, value in header.settings.variables.items():
            patch.setenv(name, value)
        exec(script, {"print": printed.append})
    assert json.loads(printed[0]) == matrix.document.targets["t"].options


def test_an_earlier_releases_run_is_published_as_a_new_one_is(tmp_path, capsys):
    env = {f"V{at}_{name}": value for at, (name, value, _) in enumerate(CREDENTIALS)}
    env |= {"STAGE": "decode", "N": "4"}
    parts, echo = [part for *_, part in CREDENTIALS], " ".join(env.values())
    runs = tmp_path / "runs"
    red = case("fail", message=f"decode refused {' '.join(parts)}", log=echo)
    old = write_run(runs, 1, red, env=env)
    write_explanation(old, explanation(summary=echo, script="s.py"))
    script = f"# Run with: STAGE=decode {echo}\nload(**{{'cookie': 'unrecorded', 'a': 'b'}})\n"
    (old / "explanations" / "s.py").write_text(script)

    assert main(["report", str(old), "--out", str(tmp_path / "site")]) == 0
    (explained,) = read_explanations(old)[0].values()
    shown = explained.summary + read_script(old, "s.py").decode()
    shown += "".join(file.read_text() for file in (tmp_path / "site").rglob("*.html"))
    assert [part for part in (*parts, "unrecorded", "STAGE=decode") if part in shown] == []
    assert "decode refused ***" in shown and "'a': 'b'" in shown

    pairs = "".join(f'{name} = "{value}"\n' for name, value in env.items())
    today = header_of(read(tmp_path, f"{TARGET}[targets.t.env]\n{pairs}")).targets["t"].env
    for day, number in ((2, "4"), (3, "5")):
        new = write_run(runs, day, case("fail"), env={**today, "N": number})
        main(["gate", str(new), "--baseline", str(old)])
        lines = [line for line in capsys.readouterr().out.splitlines() if "env." in line]
        assert lines == ["- t: env.N 4 → 5"] * (number == "5")
