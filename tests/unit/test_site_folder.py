"""`report --out` writes over its own pages, and over no one else's."""

import subprocess
import sys

import pytest

from conformance.cli import main
from tests.support.run_folders import case, write_run
from tests.support.running import COMMAND

THEIRS = "<h1>Our lab's LLM conformance</h1>"
FIRST_RELEASE = '<body>\n<nav><a href="index.html">LLM conformance</a></nav>\n<main>'


def report(tmp_path, files):
    site = tmp_path / "site"
    (site / ".git").mkdir(parents=True)
    for name, text in files.items():
        (site / name).write_text(text)
    return site, ["report", str(write_run(tmp_path, 1, case())), "--out", str(site)]


@pytest.mark.parametrize(
    "files",
    [
        {"index.html": THEIRS},
        {"about.html": THEIRS},
        {"failures.html": THEIRS, "index.html": FIRST_RELEASE},
    ],
)
def test_anothers_pages_are_refused_and_left_alone(tmp_path, capsys, files):
    site, command = report(tmp_path, files)
    assert main(command) == 4
    assert f"{next(iter(files))} there is not a page that" in capsys.readouterr().err
    assert {file.name: file.read_text() for file in site.glob("[!.]*")} == files


@pytest.mark.parametrize(
    "files", [{"CNAME": "lab.example"}, {"404.html": THEIRS, "index.html": FIRST_RELEASE}]
)
def test_other_files_and_our_own_site_are_accepted(tmp_path, files):
    site, command = report(tmp_path, files)
    assert main(command) == main(command) == 0
    kept = next(iter(files))
    assert (site / kept).read_text() == files[kept]
    assert "Drawn from 1 run" in (site / "index.html").read_text(encoding="utf-8")


def test_anothers_page_in_the_place_of_a_statement_is_refused(tmp_path, capsys):
    site, command = report(tmp_path, {})
    (site / "statements").mkdir()
    (site / "statements" / "other.html").write_text(THEIRS)
    assert main(command) == main(command) == 0
    (site / "statements" / "t.html").write_text(THEIRS)
    before = contents(site)
    assert main(command) == 4
    assert "statements/t.html there is not a page that" in capsys.readouterr().err
    assert contents(site) == before


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("manifest", ["whole", "none", "damaged"])
def test_a_rebuild_deletes_only_what_its_manifest_lists_unedited(tmp_path, manifest):
    site = tmp_path / "site"
    command = ["report", str(tmp_path / "runs"), "--out", str(site)]
    write_run(tmp_path / "runs", 1, case("fail", model="edited"), case("fail", model="fixed"))
    main(command)
    edited, fixed = sorted(site.glob("cases/*"))
    edited.write_bytes(edited.read_bytes() + b"<p>My notes.</p>")
    (site / "scripts/migrate-2024010112.py").write_text("mine")
    (site / "cases/kept-0123456789.html").write_bytes(fixed.read_bytes())
    theirs = {
        f: text for f, text in contents(site).items() if f.parent.name in ("cases", "scripts")
    }
    (file,) = site.glob(".*.json")
    if manifest == "whole":
        del theirs[fixed]
    elif manifest == "none":
        file.unlink()
    else:
        file.write_text('["cases/kept-0123456789.html"]')
    write_run(tmp_path / "runs", 2, case(model="edited"), case(model="fixed"))
    assert main(command) == main(command) == 0
    assert contents(site / "cases") | contents(site / "scripts") == theirs


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on a file's size")
def test_a_write_that_fails_leaves_the_whole_earlier_site(tmp_path):
    import resource

    def allow_only_small_files():  # support.md fits, and no page does
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    site, command = report(tmp_path, {})
    assert main(command) == 0
    before = contents(site)
    command[1] = str(write_run(tmp_path, 2, case("fail")))
    done = subprocess.run(
        [*COMMAND, *command], capture_output=True, text=True, preexec_fn=allow_only_small_files
    )
    assert done.returncode == 4
    assert done.stderr.startswith(f"ERROR: There is no room for the site in {site}")
    assert contents(site) == before
