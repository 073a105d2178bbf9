"""The typed result of a case, and the run folders that hold results."""
