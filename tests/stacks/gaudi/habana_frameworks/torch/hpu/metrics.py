import os


class _Fallbacks:
    def stats(self):
        operators = dict.fromkeys(os.environ.get("GAUDI_LACKS", "").split(), 1)
        return [("TotalNumber", len(operators)), ("FallbackOps", operators)]


def metric_global(name):
    assert name == "cpu_fallback"
    return _Fallbacks()
