"""Miniatures: an architecture's own code at a small size, with seeded random weights."""
