"""What to compute for a model, and the content-addressed store that keeps it."""
