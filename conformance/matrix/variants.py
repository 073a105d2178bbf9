"""Give each feature of a target a target of its own, such as `llama+speculation`."""

from collections.abc import Iterator
from typing import Any, cast

from pydantic import ValidationError

from conformance.matrix import names
from conformance.matrix.features import (
    VLLM_IN_PROCESS,
    ServingFeature,
    engine_started_by,
    feature_name,
    shipped_features,
)
from conformance.matrix.layers import MatrixError, MergedMatrix
from conformance.matrix.schema import Document, Key, Target, Variant
from conformance.matrix.stacks import STACKS
from conformance.worker.protocol.records import Settings

_USUAL_CHECKS = ("decode", "long", "rollout", "traffic")  # of a feature that names none


def with_variants(
    document: Document, expanded: Settings, layers: MergedMatrix, context: Settings
) -> Document:
    """Also writes the new targets into `layers.table`, from which a run records its settings.

    `expanded` is that table with its variables expanded. Raises MatrixError.
    """
    variants = _Variants(document, expanded, layers, context)
    targets = dict(pair for name in document.targets for pair in variants.of(name))
    layers.table.pop("features", None)  # the targets hold it now, where secrets are looked for
    update: Settings = {"targets": targets}
    if implied := [check for check in variants.implied_checks if check not in document.checks]:
        update["checks"] = [*document.checks, *implied]
    return document.model_copy(update=update)


class _Variants:
    """Each change is made twice: to the table as it is written, and to the expanded one."""

    def __init__(
        self, document: Document, expanded: Settings, layers: MergedMatrix, context: Settings
    ) -> None:
        self.implied_checks: dict[str, None] = {}
        self._document, self._layers, self._context = document, layers, context
        self._tables = (layers.table, expanded)

    def of(self, name: str) -> Iterator[tuple[str, Target]]:
        """The plain target, and then its variants."""
        target = self._document.targets[name]
        if not target.features:
            yield name, target
            return
        features = {each: self._tables_of(each, name) for each in target.features}
        bare = [table["targets"][name] for table in self._tables]
        for own in (None, *features):
            written, expanded = (
                _composed(table, {each: pair[at] for each, pair in features.items()}, own, target)
                for at, table in enumerate(bare)
            )
            if own is None:
                self._layers.table["targets"][name] = written
                yield name, self._validated(Target, expanded, name, "with its features off")
                continue
            if (full := f"{name}+{own}").lower() in map(str.lower, self._document.targets):
                raise self._error(
                    name, f"the cases of {own} are called {full}; rename that target."
                )
            feature = self._feature(own, features[own][1], name)
            # A resumed run must find the feature unchanged.
            judged_by = feature.model_dump(exclude={"arguments", "env", "options", "off"})
            self._layers.table["targets"][full] = {**written, "feature": str(judged_by)}
            expanded.update(plain=name, name=own, feature=feature)
            yield full, self._validated(Variant, expanded, name, f"with {own}")

    def _tables_of(self, feature: str, name: str) -> tuple[Settings, Settings]:
        """The feature's table, as written and expanded."""
        target = self._document.targets[name]
        if target.declaration.is_remote and not _command(target):
            raise self._error(
                name,
                "a server must be started anew for each feature, and the one at `url` is not ours "
                "to restart. Give `options.command` in place of `url`, or remove `features`.",
            )
        if feature in self._document.features:
            written, expanded = (
                [own for typed, own in table["features"].items() if feature_name(typed) == feature]
                for table in self._tables
            )
            if written[1:]:
                raise self._error(
                    name, f"[features.{feature}] is there in two spellings; keep one."
                )
            if self._document.features[feature].takes_a_command and not _command(target):
                problem = f"{feature} has `arguments`, but the target has no `options.command`"
                raise self._error(name, f"{problem} to add them to; use `options` or `env`.")
            return written[0], expanded[0]
        all_shipped = shipped_features(VLLM_IN_PROCESS)
        if feature not in all_shipped:
            advice = names.suggestion(feature, [*all_shipped, *self._document.features])
            raise self._error(
                name, f"unknown feature {feature!r}; {advice} [features.{feature}] would define it."
            )
        if not (engine := _engine(target)):
            hint = ' If the command starts one of them, add `server = "llama-server"` or "vllm".'
            raise self._error(
                name,
                f"{feature} is shipped for llama-server and vLLM, and this target is neither. "
                f"Define it in [features.{feature}]." + hint * bool(_command(target)),
            )
        return shipped_features(engine)[feature], shipped_features(engine)[feature]

    def _feature(self, own: str, table: Settings, name: str) -> ServingFeature:
        """With those of its checks that run."""
        feature = ServingFeature.model_validate(table, context=self._context)
        wanted, target = feature.checks or _USUAL_CHECKS, self._document.targets[name]
        checks = [check for check in wanted if self._runs(check, target)]
        self.implied_checks |= dict.fromkeys(filter(_is_only_for_features, checks))
        if not checks:
            raise self._error(
                name,
                f"{own} is tested by {', '.join(wanted)}, which this target does not run. Add one "
                f"to the matrix's `checks`, or name others in `features.{own}.checks`.",
            )
        return feature.model_copy(update={"checks": checks})

    def _runs(self, check: str, target: Target) -> bool:
        if check not in names.CHECKS:  # the lab's own
            return True
        is_listed = check in self._document.checks or _is_only_for_features(check)
        declared, stack = names.CHECKS[check], target.declaration
        needs = ((declared.servers_only, stack.is_server), (declared.engines_only, stack.is_engine))
        return is_listed and all(has for is_needed, has in needs if is_needed)

    def _validated(self, kind: type[Target], table: Settings, name: str, how: str) -> Target:
        try:
            return kind.model_validate(table, context=self._context)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the target"
            problem = first["ctx"]["error"] if first["type"] == "value_error" else first["msg"]
            raise self._error(name, f"{how}, `{where}` is wrong: {problem}") from None

    def _error(self, name: str, problem: str) -> MatrixError:
        key: Key = ("targets", name, "features")
        return MatrixError(self._layers.origin(key), key, problem)


def _is_only_for_features(check: str) -> bool:
    """Such a check runs whether or not the matrix's `checks` names it."""
    return check in names.CHECKS and names.CHECKS[check].features_only


def _command(target: Target) -> list[str]:
    return cast(list[str], (target.declaration.is_remote and target.options.get("command")) or [])


def _engine(target: Target) -> str | None:
    if target.stack == "vllm":
        return VLLM_IN_PROCESS
    return (target.server or engine_started_by(_command(target))) if _command(target) else None


def _composed(
    table: Settings, features: dict[str, Settings], own: str | None, target: Target
) -> Settings:
    """The target's table with `own` on, and the other features off unless the target sets them."""
    spelt = names.key_name if target.stack in STACKS else str

    def parts(change: Settings) -> Settings:
        options = {spelt(key): value for key, value in change.get("options", {}).items()}
        return {"env": change.get("env", {}), "options": options}

    composed, arguments = {**table, **parts(table)}, []
    for name, feature in features.items():
        if name != own:
            off = feature.get("off", {})
            composed = _merged(parts(off), composed)
            if not _flags(off.get("arguments", [])) & _flags(_command(target)):
                arguments += off.get("arguments", [])
    if own:
        composed = _merged(composed, parts(features[own]))
        arguments += features[own].get("arguments", [])
    if arguments:
        composed["options"]["command"] = [*composed["options"]["command"], *arguments]
    return composed


def _flags(words: list[Any]) -> set[str]:
    """Each flag's name, which is the same for --cache-prompt and --no-cache-prompt."""
    flags = (str(word).partition("=")[0].replace("_", "-") for word in words)
    return {flag.lstrip("-").removeprefix("no-") for flag in flags if flag.startswith("-")}


def _merged(base: Settings, over: Settings) -> Settings:
    merged = dict(base)
    for key, value in over.items():
        is_table = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if is_table else value
    return merged
