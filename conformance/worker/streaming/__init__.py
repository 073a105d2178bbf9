"""Run a model whose weights stay in their files. docs/large-models.md has the method."""
