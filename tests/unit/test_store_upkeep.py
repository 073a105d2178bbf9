"""`conformance references --list` and `--prune`."""

import os
import time

import pytest

from conformance.cli import main
from conformance.matrix.read import read_matrix
from conformance.references.checkpoints import Checkpoints
from conformance.references.store import OF_REPLIES, Store
from conformance.references.upkeep import trim_replies
from tests.support.running import CPU, MINI

DAY = 24 * 3600

MINIATURE = f"m{1:024x}_{2:08x}"


def age(days, *paths):
    for path in paths:
        os.utime(path, (time.time() - days * DAY,) * 2)


@pytest.fixture
def filled(tmp_path, monkeypatch):
    """All but the entry `new` was last used 40 days ago."""
    cache = tmp_path / "cache"
    monkeypatch.setenv("CONFORMANCE_CACHE", str(cache))
    store = Store(cache / "references")
    store.put("old", {"value": "x" * 2_000_000}, "v")
    store.put("used", {"value": 1, "label": "decode reference of smollm2"}, "v")
    (cache / "references" / "ol" / "old-v.adopted").write_text("")
    Store(cache / "parents").put("child", "digest")
    (miniature := cache / "miniatures" / MINIATURE).mkdir(parents=True)
    (miniature / "config.json").write_text('{"model_type": "llama"}')
    (miniature / ".digest").write_text("digest")
    age(40, *cache.rglob("*"))
    store.put("new", {"value": 1}, "v")
    return cache


def files(cache):
    return {file.name for file in cache.glob("[!l]*/**/*") if file.is_file()}


def test_the_list_has_size_and_last_use_and_is_itself_no_use(filled, capsys):
    assert main(["references", "--list"]) == main(["references", "--list"]) == 0
    *_, first, second, third, newest, total = capsys.readouterr().out.splitlines()
    then = time.strftime("%Y-%m-%d", time.gmtime((filled / "parents").stat().st_mtime))
    assert [line[:10] for line in (first, second, third)] == [then] * 3
    for words in ("2.0 MB  old-v", "decode reference of smollm2", "miniature of llama"):
        assert words in first + second + third
    assert "new-v" in newest
    assert total == f"Total: 4 entries, 2.0 MB, in {filled}"


def test_pruning_drops_what_was_not_served(filled, capsys):
    assert Store(filled / "references").get("used", "v")["value"] == 1
    assert main(["references", "--prune", "41"]) == main(["references", "--prune", "30"]) == 0
    assert files(filled) == {"used-v.entry", "new-v.entry", "child-.entry"}
    nothing, something = capsys.readouterr().out.splitlines()
    assert nothing.startswith("Dropped 0 entries")
    assert something.startswith("Dropped 2 entries, 2.0 MB. Kept 2 entries")


def test_what_a_live_run_has_used_is_never_pruned(filled, tmp_path):
    class Built:
        def get(self, *arguments):
            return filled / "miniatures" / MINIATURE, "digest"

    (tmp_path / "m.toml").write_text('dtypes = ["fp32"]' + MINI + CPU)
    (cell,) = read_matrix("m.toml", tmp_path, {}).cells.values()
    checkpoints = Checkpoints(filled, None, Built())
    checkpoints.of_target(cell)
    (filled / "locks" / "using-1-killed").touch()
    assert main(["references", "--prune", "0"]) == 0
    assert files(filled) == {"config.json", ".digest", "new-v.entry", "child-.entry"}
    del checkpoints
    assert main(["references", "--prune", "0"]) == 0
    assert files(filled) == {"child-.entry"}
    assert list((filled / "locks").iterdir()) == []


def test_a_read_only_store_still_serves(filled, monkeypatch):
    def refuse(*arguments):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(os, "utime", refuse)
    assert Store(filled / "references").get("used", "v")["value"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *((["--prune", days], "not a number of days") for days in ("-1", "30d", "nan", "")),
        (["smoke", "--prune", "3"], "not allowed with"),
        ([], "one of the arguments MATRIX --list --prune is required"),
    ],
)
def test_bad_usage_drops_nothing(filled, capsys, words, message):
    before = files(filled)
    with pytest.raises(SystemExit, match="4"):
        main(["references", *words])
    assert message in capsys.readouterr().err
    assert files(filled) == before


def test_a_users_folder_in_the_cache_is_never_pruned(filled):
    theirs = [filled / name for name in ("miniatures/my_llama", "first-layers/qwen-7b")]
    for folder in theirs:
        folder.mkdir(parents=True)
    age(40, *theirs)
    assert main(["references", "--prune", "0"]) == 0
    assert all(folder.is_dir() for folder in theirs)
    assert not (filled / "miniatures" / MINIATURE).exists()


def test_only_the_references_of_the_latest_replies_are_kept(filled):
    store, others = Store(filled / "references"), files(filled)
    for days in range(5):
        store.put(key := f"{OF_REPLIES}{days}", {"value": "x" * 1000}, "v")
        age(days, store.path(key, "v"))
    store.get(f"{OF_REPLIES}4", "v")
    trim_replies(filled, most_bytes=2500)
    assert [days for days in range(5) if store.variants(f"{OF_REPLIES}{days}")] == [0, 4]
    assert set(others) < set(files(filled))
