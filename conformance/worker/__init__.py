"""All that runs in a target's Python.

Needs only Python 3.9, numpy, torch and transformers 4.35, and imports nothing else of
`conformance`: it is loaded by path, so it need not be installed there.
"""
