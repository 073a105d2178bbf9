"""Validate a JSON value against a schema. Nothing is fetched."""

from typing import Any


def best_error(schema: Any, value: Any) -> Any:
    """The `ValidationError` that says most, or None if the value fits."""
    # jsonschema is slow to import, and every run imports every check.
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry

    kind = validators.validator_for(schema, Draft202012Validator)
    validator = kind(schema, registry=Registry())  # an empty one, so that no `$ref` is fetched
    return exceptions.best_match(validator.iter_errors(value))
