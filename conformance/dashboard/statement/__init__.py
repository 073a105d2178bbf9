"""A conformance statement: what a target was shown to do, and what it was not."""
