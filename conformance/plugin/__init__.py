"""The pytest plugin. Until a matrix is asked for, it adds its options and does nothing else."""

import argparse

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "llm-conformance")
    group.addoption(
        "--conformance-matrix",
        metavar="MATRIX",
        help="run this matrix: a file, or a shipped name such as default or smoke",
    )
    group.addoption(
        "--conformance-out",
        metavar="DIR",
        help="the run folder (default: a new one under reports/runs/)",
    )
    group.addoption(
        "--conformance-require",
        metavar="TARGET_OR_KIND",
        action="append",
        default=[],
        help="make it an error, not a skip, if this target or kind of device is absent",
    )
    group.addoption(
        "--conformance-resume",
        action="store_true",
        help="run only the cases that the run in --conformance-out has not finished",
    )
    group.addoption(
        "--conformance-rerun-failed",
        metavar="RUN_DIR",
        help="make a new run of the cases that are red in this one",
    )
    group.addoption(
        "--conformance-references",
        choices=("compute", "require"),
        default="compute",
        help="require: compute no reference, and take those that another machine stored",
    )
    # From our own commands that write a matrix: how they were called, as an `Invocation`.
    group.addoption("--conformance-invocation", help=argparse.SUPPRESS)
    # From `conformance check`: somebody waits for the verdicts, so each is printed as it comes.
    group.addoption("--conformance-each-verdict", action="store_true", help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("conformance_matrix") is not None:
        activate(config)


def activate(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("conformance-cases") and not config.option.help:
        # Imported late, so that unrelated projects do not pay for numpy and pydantic.
        from conformance.plugin.startup import start

        start(config)
