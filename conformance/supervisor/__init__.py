"""Start, talk to, time and kill workers."""
