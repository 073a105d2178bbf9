"""Serve requests about a model that is loaded already, in the process that holds it."""
