"""What the suite costs beyond the work that it asks of a model."""
