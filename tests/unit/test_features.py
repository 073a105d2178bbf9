"""Features as an axis: the matrix, the proofs, the blame and the table."""

import json
import os

import pytest

from conformance.dashboard.site import write_site
from conformance.execution.record.header import new_header
from conformance.execution.record.run_inputs import settings_digest
from conformance.exports.features import FeatureTable
from conformance.exports.gate import Gate
from conformance.history.archive import read_runs
from conformance.history.targets import fold
from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.oracle import features
from conformance.oracle.features import Activity
from conformance.results.case import CaseId
from conformance.results.folder import read_run
from conformance.worker.protocol.replies import FreeReply, Wanted
from tests.support.run_folders import HOSTILE, case, write_run

SHIPPED = ["prefix-cache", "chunked-prefill", "speculation", "preemption", "quantised-cache"]
MODEL = '[models.m]\nsource = "org/m"\n'
LLAMA = ["llama-server", "--port", "{port}"]


def server(command=LLAMA, listed=SHIPPED, more=""):
    return f"""
[targets.t]
device = "cpu"
stack = "openai"
options.command = {json.dumps(command)}
features = {json.dumps(listed)}
{more}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, top="", **variables):
        (tmp_path / "lab.toml").write_text(top + "\n" + MODEL + text, encoding="utf-8")
        return read_matrix("lab.toml", tmp_path, {**os.environ, **variables})

    return read


def command_of(matrix, target):
    return matrix.document.targets[target].options["command"]


def checks_of(matrix, target):
    return list(filter(matrix.cells[f"m-{target}-bf16"].has_case, matrix.document.checks))


@pytest.mark.parametrize(
    "target",
    [
        server(),
        server(["C:\\llama\\LLAMA-SERVER.EXE", "--port", "{port}"]),
        server(["vllm", "serve", "{source}", "--port", "{port}"]),
        server(["python", "-m", "vllm.entrypoints.openai.api_server", "--port", "{port}"]),
        server(["start.sh", "{port}"], more='server = "vLLM"'),
        f'[targets.t]\ndevice = "cpu"\nstack = "vllm"\nfeatures = {SHIPPED}',
    ],
)
def test_each_engine_has_the_five_features_with_a_proof(read, target):
    targets = read(target).document.targets
    assert list(targets) == ["t", *(f"t+{name}" for name in SHIPPED)]
    for name in SHIPPED:
        feature = targets[f"t+{name}"].feature
        assert feature.not_supported or feature.proof.model_fields_set
    assert [name for name, each in targets.items() if each.quantized_cache] == ["t+quantised-cache"]


def test_a_listed_feature_is_off_in_the_plain_target_and_in_the_other_features(read):
    matrix = read(server())
    assert command_of(matrix, "t") == [*LLAMA, "--no-cache-prompt"]
    assert command_of(matrix, "t+prefix-cache") == [*LLAMA, "--cache-prompt"]
    assert "--no-cache-prompt" in command_of(matrix, "t+speculation")
    assert command_of(read(server(listed=["speculation"])), "t") == LLAMA


def test_what_the_user_has_set_stays_in_the_plain_target(read):
    typed = ["vllm", "serve", "--port", "{port}", "--enable_prefix_caching"]
    assert command_of(read(server(typed)), "t") == typed
    in_process = '[targets.t]\ndevice = "cpu"\nstack = "vllm"\nfeatures = "prefix-cache"\n'
    for keys, due in (("", False), ("options.Engine.enable_prefix_caching = true", True)):
        engine = read(in_process + keys).document.targets["t"].options["engine"]
        assert engine == {"enable_prefix_caching": due}


def test_a_feature_has_only_the_checks_that_make_it_act(read):
    other = server(listed=[]).replace("targets.t", "targets.other")
    matrix = read(server() + other, top='checks = ["load", "long"]')
    assert checks_of(matrix, "t") == ["load", "long", "traffic"]
    assert checks_of(matrix, "t+chunked-prefill") == ["long", "traffic"]
    assert checks_of(matrix, "t+speculation") == ["traffic"]
    assert checks_of(matrix, "other") == ["load", "long"]


def test_a_labs_own_feature_is_added_and_may_replace_a_shipped_one(read):
    own = """
[features.Speculation]
Arguments = ["--draft", "${DRAFT}"]
env.B = 2
options.model = "served"
checks = "decode"
Proof.Log = "drafting"
"""
    matrix = read(server(listed=["speculation"], more='env.A = "1"') + own, DRAFT="small")
    target = matrix.document.targets["t+speculation"]
    assert target.options["command"] == [*LLAMA, "--draft", "small"]
    assert (target.env, target.options["model"]) == ({"A": "1", "B": "2"}, "served")
    assert checks_of(matrix, "t+speculation") == ["decode"]
    assert matrix.document.targets["t"].env == {"A": "1"}


def test_an_exclusion_of_a_target_covers_its_features_and_a_known_entry_does_not(read):
    rules = """
[[exclude]]
target = "t"
check = "long"
[[exclude]]
target = "*+speculation"
[[known]]
target = "t"
cause = "mismatch"
"""
    cells = read(server() + rules).cells
    assert cells["m-t+chunked-prefill-bf16"].why_excluded("long")
    assert cells["m-t+speculation-bf16"].why_excluded("traffic")
    assert not cells["m-t-bf16"].why_excluded("traffic")
    assert [name for name, cell in cells.items() if cell.known] == ["m-t-bf16"]


URL = '[targets.t]\ndevice = "cpu"\nstack = "openai"\noptions.url = "http://localhost:1/v1"\n'
TORCH = '[targets.t]\ndevice = "cpu"\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (URL + 'features = ["speculation"]', "Give `options.command` in place of `url`"),
        (server(listed=["speculative"]), "did you mean 'speculation'?"),
        (server(["sglang", "{port}"]), 'add `server = "llama-server"`'),
        (TORCH + 'features = ["speculation"]', "shipped for llama-server and vLLM"),
        (TORCH + 'features = "g"\n[features.g]\narguments = ["-g"]', "no `options.command`"),
        (TORCH + 'features = "g"\n[features.g]\noptions.compil = true', "did you mean 'compile'?"),
        (TORCH + 'features = "g"\n[features.g]\nchecks = "soak"', "Add one to the matrix's"),
        (server() + "[features.g]\nproof.log = '('", "not a regular expression"),
        (server() + "[features.g]\nproof.chunk_size = 'x'", "one pair of brackets"),
        (server() + "[features.g]\nproof.countr = 'x'", "did you mean 'counter'?"),
        (server() + "[features.g]\narguments = '-g'", "must be a list of words"),
        (server() + "[features.decode]", "choose another"),
        (server() + "[features.speculation]\n[features.Speculation]", "two spellings"),
        (server() + '[targets."t+speculation"]\ndevice = "cpu"', "rename that target"),
    ],
)
def test_a_mistake_is_explained(read, text, said):
    with pytest.raises(MatrixError) as error:
        read(text)
    assert said in str(error.value)


def test_a_run_records_a_features_settings_without_its_secrets(read):
    def with_feature(key, proof="a"):
        own = f'[features.g]\narguments = ["--api-key", "{key}"]\nenv.HF_TOKEN = "{key}"\n'
        return read(server(listed=["g"]) + own + f'proof.log = "{proof}"')

    matrix = with_feature("hf_0123456789abcdefgh")
    header = new_header(matrix, [CaseId(model="m", target="t+g", dtype="bf16", check="long")], {})
    assert header.targets["t+g"].feature == "g"
    assert "--api-key" in header.model_dump_json()
    assert "0123456789abcdefgh" not in header.model_dump_json()
    assert settings_digest(with_feature("hf_0123456789abcdefgh", "b")) != settings_digest(matrix)


def replies(*counts, key="cached"):
    return Activity([(Wanted([1] * 50, 1), FreeReply([2], **{key: each})) for each in counts])


def test_the_prefix_cache_must_serve_over_half_of_the_requests():
    assert features.cache_hits(replies(0, 16, 16)).is_seen
    for counts in ((0, 16), (1, 1, 1), (None, None), ()):
        assert not features.cache_hits(replies(*counts)).is_seen


def test_a_reply_counts_as_reused_only_if_the_cached_tokens_reach_into_it():
    def said(cached):
        first = Wanted([1, 2, 3], 3), FreeReply([4, 5, 6], cached=2)
        second = Wanted([1, 2, 3, 4, 5, 6, 7], 1), FreeReply([8], cached=cached)
        return features.cache_hits(Activity([first, second])).said

    assert "1 of them reused" in said(5)
    assert "0 of them reused" in said(3)


@pytest.mark.parametrize(
    ("drafted", "accepted", "is_seen"), [(9, 4, True), (9, 9, False), (9, 0, False), (0, 0, False)]
)
def test_drafts_must_be_both_accepted_and_rejected(drafted, accepted, is_seen):
    reply = FreeReply([2], drafted=drafted, accepted=accepted)
    activity = Activity([(Wanted([1], 1), reply)], rises={"d": drafted, "a": accepted})
    assert features.drafts_in_replies(activity).is_seen is is_seen
    assert features.drafts_in_counters(activity, "d", "a").is_seen is is_seen
    assert not features.drafts_in_counters(activity, "d", "other").is_seen


def test_a_counter_must_rise():
    activity = Activity(rises={"up": 2, "still": 0})
    assert [features.risen(activity, n).is_seen for n in ("up", "still", "x")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("log", "prompt", "is_seen"),
    [("n=32", 65, True), ("n=32", 64, False), ("n=32 n=512", 65, False), ("", 999, False)],
)
def test_a_prompt_must_take_three_chunks_of_the_size_that_the_engine_logged(log, prompt, is_seen):
    activity = Activity(longest_prefill=prompt, earlier_log=log)
    assert features.chunks(activity, r"n=(\d+)").is_seen is is_seen


def test_a_log_line_counts_only_from_the_check_if_the_proof_says_so_and_may_be_private():
    activity = Activity(earlier_log="graphs are on", log="replayed for my secret")
    assert features.logged(activity, "graphs").is_seen
    assert not features.logged(activity, "graphs", only_during=True).is_seen
    assert "my secret" in features.logged(activity, "replayed.*", only_during=True).said
    activity.is_private = True
    assert "my secret" not in features.logged(activity, "replayed.*").said


def with_feature(verdict, name="speculation", **fields):
    return case(verdict, target=f"t+{name}", feature=name, **fields)


def write(folder, day, *cases, **target):
    run = write_run(folder, day, *cases, stack="openai", **target)
    header = json.loads((run / "run.json").read_text())
    for name, record in header["targets"].items():
        record["feature"] = name.partition("+")[2] or None
    (run / "run.json").write_text(json.dumps(header))
    return run


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("plain", "own", "is_blamed"),
    [
        (case("pass"), with_feature("fail"), True),
        (case("pass"), with_feature("known"), True),
        (case("fail"), with_feature("fail"), False),
        (case("known"), with_feature("fail"), False),
        (case("skip"), with_feature("fail"), False),
        (case("not-run"), with_feature("fail"), False),
        (case("pass", check="long"), with_feature("fail"), False),
        (case("pass"), with_feature("error", cause="no-evidence"), False),
        (case("fail"), with_feature("fail", stage="load", cause="crash"), True),
        (case("fail", stage="load"), with_feature("fail", stage="load"), False),
    ],
)
def test_a_feature_is_blamed_only_for_what_the_plain_target_lacks(
    tmp_path, order, plain, own, is_blamed
):
    found = read_run(write(tmp_path, 1, *[plain, own][::order])).cases[::order][1]
    assert (found.blame == "feature") is is_blamed
    assert ("only with speculation" in found.message) is is_blamed


@pytest.mark.parametrize(
    ("day", "versions", "is_blamed"), [(1.1, {}, True), (3, {}, False), (1.1, {"vllm": "2"}, False)]
)
def test_the_plain_cell_may_be_in_another_run_of_the_night(tmp_path, day, versions, is_blamed):
    write(tmp_path, 1, with_feature("fail"))
    write(tmp_path, day, case("pass"), versions=versions)
    (square,) = FeatureTable(fold(read_runs([tmp_path]))).features["speculation"].values()
    due = "fails, only with this feature" if is_blamed else "fails; not judged without it"
    assert square.words == due


def test_the_gate_names_the_feature_of_a_regression_and_misses_a_feature_that_is_lost(tmp_path):
    def history(day, *cases):
        return fold(read_runs([write(tmp_path, day, case("pass"), *cases)]))

    before = history(1, with_feature("pass"))
    gate = Gate(before, history(2, with_feature("fail")))
    assert not gate.is_open and "only with speculation" in gate.text()
    assert not Gate(before, history(2, with_feature("skip", cause="not-supported"))).is_open
    assert Gate(before, history(2, with_feature("pass"))).is_open


def test_the_table_has_every_state_and_keeps_text_as_text(tmp_path):
    refused = [{"what": "stop strings", "reason": "HTTP 400"}]
    write(
        tmp_path / "runs",
        1,
        case("pass"),
        case("fail", check="long"),
        case("pass", check="stream"),
        case("pass", check="stops", unsupported=refused),
        case("skip", check="tools", cause="not-supported", message="Not supported: tools."),
        with_feature("pass", "prefix-cache", proof="9 of 9 requests"),
        with_feature("fail", message=HOSTILE + " | @all"),
        with_feature("fail", "chunked-prefill", check="long"),
        with_feature("skip", "preemption", cause="not-supported"),
        with_feature("error", "graphs", cause="no-evidence"),
        with_feature("not-run", "quantised-cache"),
    )
    index = write_site(read_runs([tmp_path / "runs"]), tmp_path / "site")
    text = index.with_name("features.md").read_text(encoding="utf-8")
    rows = [line.replace("&nbsp;", " ") for line in text.splitlines() if line.startswith("|")]
    assert rows[2:] == [
        "| `chunked-prefill` | ✗ fails, and without it too |",
        "| `graphs` | ? no evidence |",
        "| `preemption` | – not supported |",
        "| `prefix-cache` | ✓ passes |",
        "| `quantised-cache` | ? did not run |",
        "| `speculation` | ✗ fails, only with this feature |",
        "| API: `stops` | ✓ passes, but partly not supported |",
        "| API: `stream` | ✓ passes |",
        "| API: `tools` | – not supported |",
    ]
    page = index.read_text(encoding="utf-8")
    for said in ("9 of 9 requests", "Not supported: stop strings."):
        assert said in text and said in page
    assert "At fault: the feature speculation" in page and "<script>alert" not in page
    (own,) = (index.parent / "cases").glob("*speculation*")
    assert "The feature speculation" in own.read_text(encoding="utf-8")


def test_a_features_md_of_the_users_own_is_not_overwritten(tmp_path):
    write(tmp_path / "runs", 1, case("pass"))
    (tmp_path / "features.md").write_text("# Our product's features")
    with pytest.raises(FileExistsError):
        write_site(read_runs([tmp_path / "runs"]), tmp_path)
    assert (tmp_path / "features.md").read_text() == "# Our product's features"
