"""`conformance gate`."""

import json
import shutil

import pytest
from markdown_it import MarkdownIt

from conformance.cli import main
from conformance.history.archive import read_runs
from conformance.history.targets import fold
from conformance.results.scope import Scope
from conformance.worker.protocol.placement import Timing
from tests.support.run_folders import HOSTILE, case, write_run
from tests.support.running import COMMAND, execute

STEADY = case(model="steady")


def software(verdict, cause="software-differs"):
    return case(verdict, model="steady", check="software", cause=cause)


SAME_SOFTWARE, OTHER_SOFTWARE = software("pass", None), software("fail")
ONE_OPINION = software("skip", "one-opinion")


@pytest.fixture
def gate(capsys):
    def gate(run, baseline, *options):
        status = main(["gate", str(run), "--baseline", str(baseline), *options])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return gate


@pytest.mark.parametrize(
    ("before", "after", "status", "section"),
    [
        (case(), case("fail"), 1, "Regressions"),
        (case(), case("error"), 1, "Regressions"),
        (case("known"), case("fail"), 1, "Regressions"),
        (case("skip"), case("fail"), 1, "Regressions"),
        (case("not-run"), case("fail"), 1, "Regressions"),
        (None, case("fail"), 1, "Regressions"),
        (case("error"), case("fail"), 1, "Regressions"),
        (None, case("not-run"), 1, "Lost coverage"),
        (case("skip"), case("not-run"), 1, "Lost coverage"),
        (case("error"), case("not-run"), 1, "Lost coverage"),
        (case("not-run"), case("not-run"), 1, "Lost coverage"),
        (case("error"), None, 1, "Lost coverage"),
        (case("error", target="gone"), None, 1, "Lost coverage"),
        (case(), case(gaps=["No image."]), 1, "Lost coverage"),
        (case(gaps=["3 calls."]), case(gaps=["4 calls."]), 0, "Other changes"),
        (case(gaps=["No image."]), case(gaps=["No image."]), 0, "Weak passes"),
        (case(gaps=["No image."]), case(), 0, "Gate passed"),
        (case("error"), case("skip"), 0, "Other changes"),
        (SAME_SOFTWARE, OTHER_SOFTWARE, 1, "Regressions"),
        (OTHER_SOFTWARE, OTHER_SOFTWARE, 1, "Software that still differs"),
        (OTHER_SOFTWARE, software("known"), 0, "Other changes"),
        (OTHER_SOFTWARE, SAME_SOFTWARE, 0, "Fixes"),
        (OTHER_SOFTWARE, ONE_OPINION, 0, "Other changes"),
        (SAME_SOFTWARE, ONE_OPINION, 0, "Other changes"),
        (ONE_OPINION, ONE_OPINION, 0, "Gate passed"),
        (SAME_SOFTWARE, case("skip", model="steady", check="software"), 1, "Lost coverage"),
        (case(), case("skip"), 1, "Lost coverage"),
        (case(), case("not-run"), 1, "Lost coverage"),
        (case(), None, 1, "Lost coverage"),
        (case(target="gone"), None, 1, "Lost coverage"),
        (case("fail"), case("skip"), 1, "Lost coverage"),
        (case("fail"), case("error"), 1, "Lost coverage"),
        (case("known"), None, 1, "Lost coverage"),
        (case(), case(evidence="coarse"), 1, "Lost coverage"),
        (case("fail"), case(), 0, "Fixes"),
        (case("known"), case(), 0, "Fixes"),
        (case(), case("known"), 0, "Other changes"),
        (case("fail"), case("fail", cause="crash"), 0, "Other changes"),
        (case(reference_digest="a"), case(reference_digest="b"), 0, "Changed references"),
        (case(model_digest="a"), case(model_digest="b"), 0, "Changed references"),
        (case("fail", reference_digest="a"), case("fail"), 0, "Gate passed"),
        (case(evidence="tokens"), case(), 0, "Gate passed"),
        (case("skip"), None, 0, "Gate passed"),
        (None, case(), 0, "Gate passed"),
    ],
)
def test_each_change_of_a_case(tmp_path, gate, before, after, status, section):
    baseline = write_run(tmp_path, 1, STEADY, *filter(None, [before]))
    run = write_run(tmp_path, 2, STEADY, *filter(None, [after]))
    exit_code, output = gate(run, baseline)
    assert (exit_code, output[: len(section)]) == (status, section)


def test_versions_are_compared_even_if_the_host_has_another_name(tmp_path, gate):
    baseline = write_run(tmp_path, 1, case(), lab="a1", driver="1", versions={"torch": "2.1"})
    run = write_run(tmp_path, 2, case(), lab="b2", driver="2", versions={"torch": "2.1", "x": "3"})
    status, output = gate(run, baseline)
    assert status == 0
    assert "driver 1 → 2" in output
    assert "x none → 3" in output
    assert "torch" not in output


def test_the_output_is_utf_8_in_any_locale(tmp_path):
    before, after = (write_run(tmp_path, day, STEADY, driver=f"1.{day}") for day in (1, 2))
    command = [*COMMAND, "gate", after, "--baseline", before]
    done = execute(command, tmp_path, {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0, done.stdout
    assert "driver 1.1 → 1.2" in done.stdout


def test_folders_of_runs_are_matched_by_lab(tmp_path, gate):
    for day, verdicts in ((1, ("pass", "fail")), (2, ("fail", "pass"))):
        for lab, verdict in zip(("haifa", "oslo"), verdicts, strict=True):
            write_run(tmp_path / str(day), day, case(verdict), lab=lab)
    status, output = gate(tmp_path / "2", tmp_path / "1")
    assert status == 1
    assert "Regressions\n- t (haifa)" in output
    assert "Fixes\n- t (oslo)" in output


def test_two_runs_that_tested_nothing_do_not_pass(tmp_path, gate):
    status, output = gate(*(write_run(tmp_path, day, case("skip")) for day in (2, 1)))
    assert status == 1
    assert "nothing was tested" in output


def test_a_folder_with_no_run_is_a_usage_error(tmp_path, gate):
    status, output = gate(write_run(tmp_path, 1, case()), tmp_path / "missing")
    assert status == 4
    assert "missing is not a run folder" in output


def test_text_stays_text_in_markdown(tmp_path, gate):
    text = f"`` [x](https://example.org) `{HOSTILE}\n# ![y](z)"
    hostile = case("fail", model=text, target="`<b>", cause=text, message=text)
    status, output = gate(
        write_run(tmp_path, 2, hostile), write_run(tmp_path, 1, case("skip")), "--markdown"
    )
    inline = [child for token in MarkdownIt().parse(output) for child in token.children or ()]
    assert status == 1
    assert {each.type for each in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert any(HOSTILE in each.content for each in inline if each.type == "code_inline")


@pytest.mark.parametrize("judged", ["the run", "a copy", "all runs"])
def test_a_baseline_that_holds_tonight_is_compared_by_the_night_before(tmp_path, gate, judged):
    runs, models = tmp_path / "runs", [f"m{at}" for at in range(30)]
    write_run(runs, 1, *(case(model=model) for model in models))
    tonight = write_run(runs, 2, *(case("fail", model=model) for model in models))
    shutil.copytree(tonight, runs / "again" / "tonight")
    copy = shutil.copytree(tonight, tmp_path / "copy")
    status, output = gate({"the run": tonight, "a copy": copy, "all runs": runs}[judged], runs)
    assert (status, "Gate failed: 30 regressions" in output) == (1, True), output
    assert "run of 2026-01-02 02:00 with that of 2026-01-01 02:00 UTC" in output


def test_no_shard_of_tonight_and_no_later_run_is_the_baseline(tmp_path, gate):
    write_run(tmp_path, 1, case(model="a"), case(model="b"))
    for day, model in ((2, "a"), (2.1, "b")):
        write_run(tmp_path / "tonight", day, case("fail", model=model))
    write_run(tmp_path, 3, case("fail", model="a"), case("fail", model="b"), case(target="new"))
    assert "2 regressions, 0 cases lost" in gate(tmp_path / "tonight", tmp_path)[1]


def test_a_baseline_with_no_earlier_night_is_refused(tmp_path, gate):
    run = write_run(tmp_path, 1, case("fail"))
    write_run(tmp_path, 2, case("fail"))
    for baseline in (run, shutil.copytree(run, tmp_path / "copy"), tmp_path):
        status, output = gate(run, baseline)
        assert (status, "never compared with itself" in output) == (4, True)


def test_a_baseline_may_be_run_second(tmp_path, gate):
    candidate, main_branch = write_run(tmp_path, 1, case("fail")), write_run(tmp_path, 1.1, case())
    assert "Gate failed: 1 regression" in gate(candidate, main_branch)[1]


@pytest.mark.parametrize("judged", ["tonight", "all runs"])
def test_a_silent_target_fails_every_night_until_it_leaves_the_matrix(tmp_path, gate, judged):
    def night(day, *targets, matrix=("t", "quiet")):
        scopes = {name: Scope(models={"m": ["bf16"]}) for name in matrix}
        run = write_run(tmp_path, day, *(case(target=name) for name in targets), scopes=scopes)
        return gate(run if judged == "tonight" else tmp_path, tmp_path)

    night(1, "t", "quiet")
    for day in range(2, 7):
        status, output = night(day, "t")
        assert (status, "has left no run since 2026-01-01" in output) == (1, True), output
    night(7, "t", matrix=["t"])
    assert night(8, "t", matrix=["t"])[0] == 0


def test_a_silent_shard_fails_every_night_until_its_model_leaves_the_matrix(tmp_path, gate):
    def night(day, *cases, models=("steady", "m")):
        scope = Scope(models={name: ["bf16"] for name in models}, checks={"bf16": ["decode"]})
        return gate(write_run(tmp_path, day, *cases, scopes={"t": scope}), tmp_path)[0]

    night(1, STEADY, case())
    assert [night(day, STEADY) for day in (2, 3, 4)] == [1, 1, 1]
    assert night(5, STEADY, models=["steady"]) == 0


def test_a_lab_whose_name_changes_every_night_has_no_silent_target(tmp_path, gate):
    for day, verdict in enumerate(("pass", "pass", "fail"), 1):
        run = write_run(tmp_path, day, case(verdict), lab=f"container-{day}")
    output = gate(run, tmp_path)[1]
    assert ("Passed before" in output, "1 regression, 0 cases lost" in output) == (True, True)


def test_a_lab_that_goes_silent_is_missed_though_another_has_a_target_of_that_name(tmp_path, gate):
    write_run(tmp_path, 1, case(), lab="haifa")
    for day in (1.1, 2.1, 3.1):
        run = write_run(tmp_path, day, case(), lab="oslo")
    assert gate(run, tmp_path)[1].startswith("Lost coverage\n- t (haifa)")


def test_a_partial_night_in_the_baseline_hides_nothing(tmp_path, gate):
    write_run(tmp_path, 1, STEADY, case(check="long"), case("fail", check="chat"))
    write_run(tmp_path, 2, STEADY)
    run = write_run(tmp_path, 3, STEADY, case("skip", check="long"), case("fail", check="chat"))
    assert "0 regressions, 1 case lost" in gate(run, tmp_path)[1]


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_software_that_differs_fails_until_it_is_run_again_and_names_the_step(
    tmp_path, gate, options
):
    write_run(tmp_path, 1, STEADY, OTHER_SOFTWARE)
    write_run(tmp_path, 2, STEADY)
    status, output = gate(write_run(tmp_path, 3, STEADY), tmp_path, *options)
    assert (status, "the software differs in 1 cell" in output) == (1, True)
    assert "conformance references lab.toml --accept" in output


def test_a_gap_is_not_lost_coverage_against_a_release_that_recorded_none(tmp_path, gate):
    file = write_run(tmp_path, 1, case()) / "cases.jsonl"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "gaps"})
    )
    status, output = gate(write_run(tmp_path, 2, case(gaps=["No image."])), tmp_path, "--markdown")
    assert (status, "1 cell passed on weak evidence" in output) == (0, True)
    assert "recorded no gaps, and this pass has one. No image." in output


def test_a_modified_package_is_a_change_of_version(tmp_path, gate):
    versions = {"transformers": "5.1"}
    write_run(tmp_path, 1, case(), versions=versions)
    run = write_run(tmp_path, 2, case(), versions=versions, modified={"transformers": "1 file, ab"})
    assert "transformers 5.1 → 5.1 (modified: 1 file, ab)" in gate(run, tmp_path)[1]


@pytest.mark.parametrize(
    ("nights", "status", "section", "counts"),
    [
        ("pfpf", 1, "Flaky failures", (0, 1, 0)),
        ("fpfp", 0, "Other changes", (0, 0, 0)),
        ("pppf", 1, "Regressions", (1, 0, 0)),
        ("fffp", 0, "Fixes", (0, 0, 1)),
    ],
)
def test_the_gate_and_the_pages_agree_on_flaky_cases(
    tmp_path, gate, nights, status, section, counts
):
    for day, letter in enumerate(nights, 1):
        last = write_run(
            tmp_path, day, case({"p": "pass", "f": "fail"}[letter], message="Too far.")
        )
    (target,) = fold(read_runs([tmp_path])).targets
    shown = target.changes
    assert tuple(map(len, (shown.regressions, shown.flaky_failures, shown.fixes))) == counts
    for judged in (last, tmp_path):
        exit_code, output = gate(judged, tmp_path)
        assert (exit_code, output.splitlines()[0]) == (status, section)
        assert f"{counts[0]} regression" in output and f"{counts[2]} fix" in output
        assert ("1 flaky failure" in output) == bool(counts[1])
        assert ('The failure was "Too far."' in output) == bool(counts[2])


def test_a_speed_from_a_shared_host_is_said_not_to_be_judged(tmp_path, gate):
    for day, rate in enumerate((100, 100, 100, 10), 1):
        speed = Timing(tokens_per_second=rate, host_was_shared=rate == 10)
        last = write_run(tmp_path, day, case(check="generate", speed=speed))
    status, output = gate(last, tmp_path, "--max-slowdown")
    assert status == 0
    assert "0 of 0 timed cells slower (1 more not judged: they shared the host" in output
