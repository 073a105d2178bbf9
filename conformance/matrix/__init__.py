"""Read and validate a matrix file, and expand it to cells."""
