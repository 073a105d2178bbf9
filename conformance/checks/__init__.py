"""The checks: each is one question, asked of every cell. None names a device or a stack."""
