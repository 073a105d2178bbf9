"""A case in plain text, for the reports of other tools."""

from conformance.results.case import Case, Verdict


def headline(case: Case, why_weak: str | None = None) -> str:
    """A one-line summary. It starts with the cause, which Allure's categories match on."""
    if why_weak:
        return f"Weak pass. {why_weak} {case.message}".rstrip()
    if case.verdict in (Verdict.PASS, Verdict.SKIP):
        return case.message
    if case.verdict is Verdict.NOT_RUN:
        return f"not-run: {case.message}"
    known = "known " if case.verdict is Verdict.KNOWN else ""
    return f"{known}{case.cause or 'unknown'}: {case.message}"


def facts(case: Case) -> dict[str, str]:
    """A case's short result fields, without its identity and its messages."""
    keys = {"verdict", "stage", "cause", "blame", "tolerance_used", "evidence", "scheme", "card"}
    keys.add("steps_judged")
    fields = case.model_dump(mode="json", include=keys, exclude_none=True)
    return {key: format(value, ".3g" * (type(value) is float)) for key, value in fields.items()}


def remarks(case: Case) -> str:
    listed = [f"{entry.entry} {entry.reason}".rstrip() for entry in case.known[:1]]
    parts = [("Advice", case.advice), ("At", case.location), ("Note", case.note)]
    parts += [(f"Attempt {number}", str(each)) for number, each in enumerate(case.attempts, 1)]
    parts += [("Listed as known", text) for text in listed]
    if case.reproduction:
        parts += [(name[0].upper() + name[1:], text) for name, text in case.reproduction.parts]
    return "\n".join(f"{name}: {text}" for name, text in parts if text)
