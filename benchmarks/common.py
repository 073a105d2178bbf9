"""The models of the matrix `full`, and Markdown tables."""

from __future__ import annotations

import argparse
from pathlib import Path

from conformance import shipped
from conformance.matrix.read import read_matrix
from conformance.worker import vendors
from conformance.worker.checkpoints import hub
from conformance.worker.miniatures.build import build_miniature
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.stacks import StackSpec

ON_THE_CPU = StackSpec()


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="the references stay on the CPU")
    parser.add_argument(
        "--imports", nargs="+", default=[], metavar="MODULE", help="that bring it to torch"
    )


def device_of(options: argparse.Namespace) -> StackSpec:
    stack = StackSpec(device=options.device, imports=options.imports)
    if absent := vendors.create(stack).why_absent():
        raise SystemExit(f"There is no device to calibrate on: {absent}.")
    return stack


def files_of(name: str, scratch: Path) -> ModelFiles:
    model = read_matrix("full", scratch, {}).document.models[name]
    if model.source:
        return ModelFiles(folder := hub.fetch(model.source, None, weights=True), folder)
    folder, data = str(scratch / name), shipped.fixture("miniatures")
    build_miniature(folder, model.architecture, ModelFiles(), model.config, **data)
    return ModelFiles(folder, str(scratch / name / "tokenizer"))


def table(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
