"""A small checkpoint on disk, for tests that need a model's folder."""

from conformance import shipped
from conformance.worker.miniatures.build import build_miniature

FILES = {"tokenizer": None, "trust_remote_code": False, "auto_class": None, "load": {}}


def small_checkpoint(folder, architecture="llama", **config):
    """Returns the files as a worker loads them."""
    build_miniature(str(folder), architecture, FILES, config, **shipped.fixture("miniatures"))
    return {**FILES, "folder": str(folder), "tokenizer": str(folder / "tokenizer")}


def model_table(files, keys=""):
    paths = f"source = '{files['folder']}'\ntokenizer = '{files['tokenizer']}'"
    return f"[models.mini]\n{paths}\n{keys}\n"
