"""Does this model give the right answers on this device, in this dtype, with this stack?

`conformance.check(model)` judges a model that is loaded already.

PYTEST_DONT_REWRITE: the command imports this package before pytest, which would warn of it.
"""

import random
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = ["Report", "check"]

if TYPE_CHECKING:
    from conformance.api import check
    from conformance.api.report import Report
else:

    def __getattr__(name: str) -> object:
        """Imported late, since every pytest session and every command imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        state = random.getstate()  # importing rich draws a number
        import conformance.api

        random.setstate(state)
        return getattr(conformance.api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
