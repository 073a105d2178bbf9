"""Pages drawn from results alone."""
