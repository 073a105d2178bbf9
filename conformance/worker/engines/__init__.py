"""Engines: stacks that hold no torch model, and answer the operations on a model themselves."""
