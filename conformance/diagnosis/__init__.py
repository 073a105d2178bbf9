"""From a failure to its cause and blame."""
