"""Scores along the passages of a fixed text, from which a quantised cell's loss is measured."""

from typing import Optional

from .decoding import ForcedPath, Observed, Trace
from .frames import ModelRequest
from .records import Floats, Record
from .truth import Truth


class ParentScores(Record):
    """What the float parent gives along one passage."""

    trace: Trace  # of the tokens that the passage watches
    kl: Floats  # at each position, from the parent to the truth, over the whole vocabulary


class Passages(Truth):
    """A path for each passage. Its first half is the prompt, and the text's own tokens follow."""

    parents: Optional[list[ParentScores]] = None  # if the request had `has_parent`


class KeepParentScores(ModelRequest[None]):
    """Write the model's scores of the whole vocabulary to the worker's scratch folder."""

    text: str
    length: int
    positions: int


class TruePassages(ModelRequest[Passages]):
    """Compute the reference for passages of `length` tokens, until `positions` are scored."""

    text: str
    length: int
    positions: int
    has_parent: bool = False  # compare with what `KeepParentScores` wrote, and delete that


class ScorePassage(ModelRequest[Observed]):
    """Get a device's scores along a path in the cheapest way. It may stop before the path ends.

    Of an engine that shows only its top scores, the trace's tail covers the others that it shows.
    """

    path: ForcedPath
