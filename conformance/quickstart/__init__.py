"""Judge one model with no matrix file, and write a first matrix for a machine."""
