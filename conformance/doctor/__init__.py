"""Whether this machine can run a matrix, and if not, why."""
