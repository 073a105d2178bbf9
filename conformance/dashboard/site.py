"""Write the static site: its overview, its pages and its badges."""

import base64
import hashlib
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from conformance import shipped
from conformance.dashboard.addresses import case_page, cell_address
from conformance.dashboard.by_check import check_rows
from conformance.dashboard.case_pages import Page, failure_pages, template_globals
from conformance.dashboard.explained import Explanations
from conformance.dashboard.findings import Findings, models_of, stale_by_lab
from conformance.dashboard.inside import operator_rows
from conformance.dashboard.night_marks import lines_of, mark_counts, marks_by_night, news_first
from conformance.dashboard.site_folder import refuse_foreign_site, replace_site
from conformance.dashboard.statement.pages import statement_page, statement_pages
from conformance.dashboard.trends import Slowdowns, earlier_losses, kl_trend, speed_rows
from conformance.exports.features import FeatureTable
from conformance.exports.support import SupportMatrix, kind_of, one_opinion
from conformance.history.changes import changed_reference, setup_changes
from conformance.history.nights import Origin
from conformance.history.slowdown import LEAST_NIGHTS, MEASURES
from conformance.history.targets import TREND_NIGHTS, History, fold
from conformance.results.case import Verdict
from conformance.results.folder import Run
from conformance.results.secrets.scrubber import without_passwords
from conformance.results.stale import Stale
from conformance.results.wording.loss import kl_in_words, loss_figures, nats
from conformance.results.wording.phrases import counted, share
from conformance.results.wording.text import file_stem, one_line, printable

_STYLES = ("style.css", "cases.css")  # a later one overrides an earlier one


def write_site(runs: Iterable[Run], folder: Path) -> Path:
    """`runs` come oldest first; those from `read_runs` show their explanations too.

    Returns the page to open. Raises OSError; a full disk leaves the earlier site whole.
    """
    refuse_foreign_site(folder)
    history = fold(runs)
    stale = stale_by_lab(history.targets)
    everything = Findings(history.targets, stale)
    explanations = Explanations(everything.entries)
    for problem in explanations.problems:
        print(f"WARNING: {one_line(problem)}", file=sys.stderr)
    history.problems += explanations.problems
    support, features = SupportMatrix(history), FeatureTable(history)
    overview = {"findings": everything, "support": support, "features": features}
    pages = chain(
        _target_pages(history, stale, features),
        _night_pages(history),
        statement_pages(history),
        failure_pages(everything, explanations),
        [("index.html", "index.html", overview)],
    )
    exports = {"support.md": support.as_markdown(), "support.csv": support.as_csv()}
    exports["features.md"] = features.as_markdown()
    texts = chain(exports.items(), _drawn(pages, history))
    files = ((address, text.encode()) for address, text in texts)
    replace_site(folder, chain(explanations.scripts.items(), files))
    return folder / "index.html"


def _drawn(pages: Iterable[Page], history: History) -> Iterator[tuple[str, str]]:
    templates = _templates(history)
    for address, template, values in pages:
        root = "../" * address.count("/")
        page = templates.get_template(template).render(history=history, root=root, **values)
        yield address, printable(page)


def _target_pages(
    history: History, stale: list[tuple[str, Stale]], features: FeatureTable
) -> Iterator[Page]:
    for device in history.devices:
        for kind, stem, title, tally, targets in [
            ("device", device.stem, device.kind, device.tally, device.targets),
            *(
                ("target", target.stem, target.name, target.tally, [target])
                for target in device.targets
            ),
        ]:
            values = {
                "device": device,
                "title": title,
                "tally": tally,
                "targets": targets,
                "badge": f"badges/{kind}-{stem}.svg",
                "address": f"{kind}s/{stem}.html",
                "findings": Findings(targets, stale),
                "features": features,
            }
            yield f"{kind}s/{stem}.html", f"{kind}.html", values
            yield f"badges/{kind}-{stem}.svg", "badge.svg", values


def _night_pages(history: History) -> Iterator[Page]:
    for target in history.targets:
        marks = marks_by_night(target)
        for night in target.past:
            if address := target.page_of(night.origin):
                values = {"target": target, "night": night, "marks": marks.get(night.number, {})}
                yield address, "night.html", values


def _templates(history: History) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped.TEMPLATES),
        autoescape=True,
        auto_reload=False,
        finalize=_fit_to_publish,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = _joined(*_STYLES), _joined("filter.js")
    templates.globals.update(
        template_globals(),
        STYLE=Markup(style),
        SCRIPT=Markup(script),
        SCRIPT_HASH=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        TREND_NIGHTS=TREND_NIGHTS,
        LEAST_NIGHTS=LEAST_NIGHTS,
        MEASURES=MEASURES,
        Verdict=Verdict,
        check_rows=check_rows,
        Slowdowns=Slowdowns,
        kind_of=kind_of,
        kl_in_words=kl_in_words,
        kl_trend=kl_trend,
        loss_figures=loss_figures,
        setup_changes=setup_changes,
        speed_rows=speed_rows,
        case_page=case_page,
        cell_address=cell_address,
        lines_of=lines_of,
        mark_counts=mark_counts,
        news_first=news_first,
        changed_reference=changed_reference,
        counted=counted,
        earlier_losses=earlier_losses,
        file_stem=file_stem,
        models_of=models_of,
        one_opinion=one_opinion,
        operator_rows=operator_rows,
        report=report,
        statement_page=partial(statement_page, history=history),
    )
    templates.filters.update(
        when=_when, number="{:,}".format, nats=nats, share=share, spans=_spans, of_limit=_of_limit
    )
    return templates


def _joined(*names: str) -> str:
    return "".join((shipped.TEMPLATES / name).read_text(encoding="utf-8") for name in names)


def _fit_to_publish(value: Any) -> Any:
    """Every value on a page passes through here, so that no page shows a URL's password."""
    return without_passwords(str(value)) if type(value) in (str, list, dict) else value


def report(origin: Origin) -> str:
    folder = origin.folder.absolute().name if origin.folder else "RUN_DIR"
    return shlex.join(["conformance", "report", folder, "--out", f"{folder}/dashboard"])


def _of_limit(used: float | None) -> str:
    """Such as `42% of the limit` or `3.0× the limit`."""
    return "" if used is None else f"{share(used)}{' of' * (used <= 1)} the limit"


def _when(time: datetime, pattern: str = "%Y-%m-%d %H:%M UTC") -> str:
    return time.astimezone(timezone.utc).strftime(pattern)


def _spans(text: str) -> Markup:
    """Our own advice marks names with backticks."""
    parts = re.split(r"`([^`]+)`", without_passwords(text))
    return Markup().join(
        Markup("<code>%s</code>") % part if at % 2 else part for at, part in enumerate(parts)
    )
