"""The lines that are printed as verdicts come."""

from unittest import mock

from rich.console import Console

from conformance.plugin.progress import Progress
from conformance.plugin.verdict_lines import VerdictLines, for_a_terminal
from conformance.results.case import CaseId
from tests.support.run_folders import case

TRUTH = "The truth was made from the weights of /models/a. b.gguf."


def lines_after_each(cases, shows_each):
    """For each case, the lines that its arrival printed."""
    config = mock.MagicMock()
    config.getoption.return_value, config.get_verbosity.return_value = shows_each, 1
    writer = config.get_terminal_writer()
    writer.width_of_current_line = 0
    progress = Progress(config, mock.Mock(text=str))
    progress.begin([CaseId(**each.cell._asdict(), check=each.check) for each in cases])
    printed = []
    for each in cases:
        writer.write.reset_mock()
        progress.finish(each, is_absent=False, is_weak=False)
        printed.append([call.args[0].rstrip() for call in writer.write.call_args_list])
    return printed


def test_check_prints_each_verdict_under_its_cell_and_a_cells_remark_once():
    first, second, other, third, _ = lines_after_each(
        [
            case(message=f"It is right. {TRUTH}", tolerance_used=0.5),
            case(check="chat", message=f"So is this. {TRUTH}", gaps=["One was left out."]),
            case(dtype="fp16", message=f"It is right. {TRUTH}"),
            case("fail", check="long", message=f"It is\x1b[2J\nwrong. {TRUTH}", tolerance_used=3),
            case(dtype="fp16", check="chat"),
        ],
        shows_each=True,
    )
    heading = "m on t in bf16 (check, verdict, tolerance used)"
    assert first == ["", heading, f"  decode     pass        50%  It is right. {TRUTH}"]
    assert second == ["  chat       weak pass        So is this. One was left out."]
    assert other[1].startswith("m on t in fp16") and other[2].endswith(TRUTH)
    assert third[1:3] == [heading, "  long       fail       3.0×  It is\ufffd[2J wrong."]


def test_on_a_terminal_a_message_stays_text_and_wraps_in_its_column():
    console = Console(width=50, color_system=None)
    with console.capture() as shown:
        row = VerdictLines().row(case(message="[red]one two three four five six"))
        console.print(for_a_terminal(row))
    first, second = map(str.rstrip, shown.get().splitlines())
    assert first == "  decode     pass             [red]one two three"
    assert second == " " * 30 + "four five six"


def test_run_prints_a_cells_first_red_verdict_before_the_cell_ends():
    wrong = [case("fail", check=check, message="Wrong.") for check in ("decode", "chat", "long")]
    *early, last = lines_after_each([case(check="load"), *wrong], shows_each=False)
    assert early == [[], ["  m on t in bf16: decode fails. Wrong."], []]
    assert last[0].startswith("m on t in bf16: 3 failed, 1 passed")
