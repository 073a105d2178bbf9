"""Judge what a device recorded against the reference. Pure functions over numpy arrays."""
