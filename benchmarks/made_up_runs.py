"""Run folders with made-up results, for timing the dashboard and for looking at its pages.

`python -m benchmarks.made_up_runs DIR` writes a fleet that has every state.
"""

import math
import random
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path

from conformance.results.case import Case, CaseId, Detail, KnownEntry
from conformance.results.folder import Header, ModelRecord, TargetRecord
from conformance.results.invocation import Invocation
from conformance.results.quality import Quality
from conformance.results.reproduction import RequestToRepeat, Unsupported
from conformance.results.scope import Scope
from conformance.worker.protocol.placement import Timing

CHECKS = ["load", "placement", "tokenizer", "decode", "generate"]
CHECKS += ["chat", "long", "batch", "repeat", "cache"]
DTYPES = ("bf16", "fp16")
TARGETS = {
    "hpu-lazy": ("hpu", "optimum-habana", "Gaudi 2"),
    "hpu-eager": ("hpu", "optimum-habana", "Gaudi 2"),
    "arc": ("xpu:1", "ipex", "Arc A770"),
    "h100": ("cuda", "torch", "H100"),
    "cpu": ("cpu", "torch", "Xeon"),
}
FAMILIES = ("llama", "qwen2", "gemma2", "mistral", "phi3", "glm", "falcon", "mixtral")
FIRST_NIGHT = datetime(2026, 3, 1, 2, tzinfo=timezone.utc)
NO_NUMBERS = ("load", "placement", "tokenizer", "stops", "stream", "schema", "tools")
SERVER_CHECKS = ["load", "placement", "tokenizer", "software", "decode", "generate", "chat"]
SERVER_CHECKS += ["stops", "stream", "schema", "tools", "long", "repeat", "shapes", "concurrent"]
SERVER_CHECKS += ["rollout", "traffic", "sample"]
FEATURES = {
    "prefix-cache": ["traffic"],
    "speculation": ["rollout", "traffic"],
    "preemption": ["rollout", "traffic"],
}


def write_nights(folder: Path, nights: int, cases: int) -> None:
    """`cases` a night, rounded down to whole models. A driver upgrade spoils the last night."""
    count = cases // (len(TARGETS) * len(DTYPES) * len(CHECKS))
    models = {
        f"{FAMILIES[at % 8]}-{at // 8 + 1}{'-mini' if at % 3 else 'b'}": ModelRecord(
            source=FAMILIES[at % 8], miniature=bool(at % 3)
        )
        for at in range(count)
    }
    planned = [
        CaseId(model=model, target=target, dtype=dtype, check=check)
        for target in TARGETS
        for model in models
        for dtype in DTYPES
        for check in CHECKS
    ]
    chance = random.Random(0)
    for night in range(nights):
        age = nights - 1 - night
        started = FIRST_NIGHT + timedelta(days=night)
        header = Header(
            run_id=f"{started:%Y%m%d-%H%M%S}",
            lab="example",
            started=started,
            matrix="nightly.toml",
            models=models,
            targets={name: _target(name, age) for name in TARGETS},
            planned=planned,
        )
        _write(folder, header, [_result(case, age, chance) for case in planned])


def write_fleet(folder: Path, nights: int = 14) -> None:
    """`write_nights`, a second lab with the states that the first one lacks, and a server."""
    write_nights(folder, nights, 800)
    _write_second_lab(folder, nights)
    _write_server(folder, nights)


def _write_second_lab(folder: Path, nights: int) -> None:
    """`npu` has quantised cells, `mac` went silent four nights ago, and `tpu` is absent."""
    models = {
        "llama-1b": ModelRecord(source="llama"),
        "a-long-name-7b-instruct-v0.3": ModelRecord(source="made-up/a-long-name-7b", layers=2),
        "qwen2-1-mini": ModelRecord(source="qwen2", miniature=True),
    }
    chance = random.Random(1)
    for night in range(nights):
        age, started = nights - 1 - night, FIRST_NIGHT + timedelta(days=night, hours=3)
        tuned = {"CACHE_DTYPE": "u8" if age < 2 else "f16"}
        targets = {
            "npu": TargetRecord(device="npu", stack="openvino", device_name="AI Boost", env=tuned),
            "mac": TargetRecord(device="mps", stack="mlx", device_name="M3"),
            "tpu": TargetRecord(device="xla", stack="xla", absent="torch_xla is not installed"),
        }
        targets["npu"].versions = {"transformers": "5.27.1"}
        targets["npu"].modified = {"transformers": "1 file differs, contents 3fa9c2d1"}
        if age < 4:
            del targets["mac"]
        planned = [
            CaseId(model=model, target=target, dtype=dtype, check=check)
            for target in targets
            for model in models
            for dtype in ("fp16", "int4")
            for check in (*CHECKS, "software", *["quality"] * (dtype == "int4"))
        ]
        if not age:  # a partial run: one failure and one pass are not run again
            planned = [
                c for c in planned if (c.target, c.dtype, c.check) != ("npu", "fp16", "long")
            ]
        header = Header(
            run_id=f"{started:%Y%m%d-%H%M%S}",
            lab="second",
            started=started,
            matrix="edge.toml",
            models=models,
            targets=targets,
            planned=planned,
        )
        _write(folder, header, [_rarer_result(case, age, chance) for case in planned])


def _write_server(folder: Path, nights: int) -> None:
    """One feature passes, one broke on the last night, and the engine lacks the third."""
    models = {"llama-1b": ModelRecord(source="llama")}
    dtypes = {"fp16": [], "q4_k_m": ["quality"]}
    checks = {"llama": {dtype: SERVER_CHECKS + more for dtype, more in dtypes.items()}}
    checks |= {f"llama+{name}": dict.fromkeys(dtypes, own) for name, own in FEATURES.items()}
    planned = [
        CaseId(model=model, target=target, dtype=dtype, check=check)
        for target, by_dtype in checks.items()
        for model in models
        for dtype, names in by_dtype.items()
        for check in names
    ]
    chance = random.Random(2)
    for night in range(nights):
        age, started = nights - 1 - night, FIRST_NIGHT + timedelta(days=night, hours=1)
        server = {"device": "cuda", "stack": "openai", "device_name": "L40S"}
        server["versions"] = {"llama-server": "b7410" if age else "b7455"}
        header = Header(
            run_id=f"{started:%Y%m%d-%H%M%S}",
            lab="serving",
            started=started,
            matrix="serving.toml",
            models=models,
            targets={
                name: TargetRecord(**server, feature=name.partition("+")[2] or None)
                for name in checks
            },
            scopes={
                name: Scope(models={"llama-1b": [*dtypes]}, checks=by_dtype)
                for name, by_dtype in checks.items()
            },
            planned=planned,
        )
        _write(folder, header, [_served_result(case, age, chance) for case in planned])


def _write(folder: Path, header: Header, results: list[dict]) -> None:
    run = folder / header.run_id
    run.mkdir(parents=True)
    header.finished = header.started + timedelta(minutes=40)
    header.invocation = Invocation(
        command=f"conformance run {header.matrix}", files=[header.matrix]
    )
    (run / "run.json").write_text(header.model_dump_json(), encoding="utf-8")
    with open(run / "cases.jsonl", "w", encoding="utf-8") as file:
        for case, result in zip(header.planned, results, strict=True):
            digests = {"model_digest": "a" * 64, "reference_digest": "b" * 64}
            file.write(Case(**digests, **case.model_dump(), **result).model_dump_json() + "\n")


def _target(name: str, age: int) -> TargetRecord:
    device, stack, device_name = TARGETS[name]
    driver = "1.22.0" if device == "hpu" and not age else "1.21.2"
    versions = {"python": "3.11.7", "torch": "2.13.0", "transformers": "5.27.1"}
    return TargetRecord(
        device=device, stack=stack, device_name=device_name, driver=driver, versions=versions
    )


def _result(case: CaseId, age: int, chance: random.Random) -> dict:
    family, numeric = case.model.partition("-")[0], case.check not in NO_NUMBERS
    if case.check == "chat" and family in ("falcon", "phi3"):
        return {"verdict": "skip", "message": "Does not apply: the model has no chat template."}
    if case.target == "hpu-lazy" and family == "glm" and numeric:
        listing = KnownEntry(entry="model=glm-* target=hpu-lazy cause=torchscript")
        raised = _raised("Unknown device for graph fuser", "torchscript", "model")
        return {**raised, "verdict": "known", "known": [listing]}
    if case.target == "hpu-lazy" and family in ("gemma2", "mistral") and numeric and not age:
        return _mismatch(chance)
    if case.target == "arc" and family == "qwen2" and case.check == "repeat" and age % 3 != 1:
        return _raised("could not create a primitive", "device-lost", "device")
    if case.target == "h100" and family == "mixtral" and case.check == "batch" and 0 < age < 6:
        return _mismatch(chance)
    measured = {"tolerance_used": chance.uniform(0.2, 0.6), "evidence": "logits"} if numeric else {}
    if case.check == "generate":
        pace = chance.gauss(1, 0.02) * (0.7 if case.target == "hpu-eager" and not age else 1)
        measured["speed"] = Timing(
            tokens_per_second=90 * pace, first_token_seconds=0.04 / pace, peak_bytes=2_600_000_000
        )
    message = "128 steps on 4 prompts are within tolerance." if numeric else "It is as expected."
    return {"verdict": "pass", "message": message, **measured}


def _rarer_result(case: CaseId, age: int, chance: random.Random) -> dict:
    model, is_npu = case.model.partition("-")[0], case.target == "npu"
    if case.target == "tpu":
        return {"verdict": "skip", "message": "Absent: torch_xla is not installed."}
    if case.check == "software":
        advice = "For a second opinion, set `reference.python` to a Python with stock packages."
        message = "There is no other software to compare with."
        return {"verdict": "skip", "cause": "one-opinion", "message": message, "advice": advice}
    if is_npu and model == "llama" and case.check == "long":  # from the first night on
        raised = _raised("to_shape was called on a dynamic shape", "static-shape", "stack")
        return {**raised, "advice": "Bound the shapes in `options.properties`."}
    if is_npu and model == "llama" and case.check == "generate" and age < 2:  # by a setting
        gaps = Detail(name="prompt 'code'", errors=[0, 0, 0.05, 0, 1.4], limits=[0.3] * 5)
        return {**_mismatch(chance), "detail": gaps.model_copy(update={"of_choices": True})}
    if is_npu and model == "a" and case.dtype == "int4" and not age:
        message = "The reference needs 31 GB, and 9 GB are free."
        return {"verdict": "error", "cause": "out-of-memory", "message": message}
    if is_npu and model == "qwen2" and case.check == "batch" and not age:
        return {"verdict": "skip", "message": "Excluded by the matrix: too slow"}
    if case.check == "quality":
        return _loss(is_npu, is_worse=is_npu and model == "llama" and age < 2)
    result = _result(case, age, chance)
    if is_npu and model == "qwen2" and case.check == "repeat":
        result["known"] = [KnownEntry(entry="model=qwen2-* check=repeat cause=crash")]
    if is_npu and model == "qwen2" and case.check == "decode":
        result["gaps"] = ["The image of prompt 'cat' was not judged."]
    if case.target == "mac" and case.dtype == "int4" and "evidence" in result:
        result["evidence"] = "coarse"
    return result


def _served_result(case: CaseId, age: int, chance: random.Random) -> dict:
    feature = case.target.partition("+")[2]
    if feature == "preemption":
        message = "llama-server does not preempt requests."
        return {"verdict": "skip", "cause": "not-supported", "message": message, "feature": feature}
    if feature == "speculation" and case.check == "rollout" and not age:
        message = "In reply 3, a token trails the reference's by 2.1. Rounding explains 0.3."
        wrong = {"message": message, "tolerance_used": 7.0, "blame": "stack", "detail": None}
        return {**_mismatch(chance), **wrong, "feature": feature}
    if feature:
        acted = "The server reported cached tokens for 8 of 10 requests."
        acted = acted if feature == "prefix-cache" else "It accepted 212 of 340 drafted tokens."
        return {**_result(case, age, chance), "feature": feature, "proof": acted}
    if case.check == "quality":
        return _loss(shows_weights=True, is_worse=False)
    if case.check == "schema":
        refusal = Unsupported(what="JSON schemas", reason="400: response_format is not supported")
        message = "The server refused every request that has a JSON schema."
        refused = {"cause": "not-supported", "message": message, "unsupported": [refusal]}
        return {"verdict": "skip", **refused}
    if case.check == "stops" and case.dtype == "fp16" and age < 5:
        request = RequestToRepeat(
            start="llama-server -m llama-1b-f16.gguf --port 8080",
            curl="""curl localhost:8080/v1/completions -d '{"prompt": "1 2", "stop": [" 4"]}'""",
            expected="' 3'",
            came="' 3 4 5 6'",
        )
        message = "The reply goes on after the stop string ' 4'."
        breach = {"cause": "stop-ignored", "blame": "stack", "reproduction": request}
        return {"verdict": "fail", "stage": "compare", "message": message, **breach}
    if case.check in ("stops", "stream", "tools"):
        return {"verdict": "pass", "message": "12 replies keep to the API.", "evidence": "text"}
    return _result(case, age, chance)


def _loss(shows_weights: bool, is_worse: bool) -> dict:
    added = 0.05 if is_worse else 0.002
    kl = 0.19 + added
    split = {"file_kl": 0.19, "added_kl": added, "added_kl_limit": 0.008}
    more = split if shows_weights else {"is_lower_bound": True}
    result = {
        "verdict": "pass",
        "message": f"The mean KL from the float parent is {kl:.2f}.",
        "tolerance_used": math.sqrt(added / 0.008),
        "evidence": "logits" if shows_weights else "coarse",
        "kl": kl,
        "top1_agreement": 0.93 - kl,
        "quality": Quality(positions=1024, kl_interval=(kl - 0.02, kl + 0.02), kl_p99=1.2, **more),
    }
    if is_worse:
        message = "The device adds a KL of 0.05, where rounding allows 0.008."
        result.update(verdict="fail", cause="mismatch", blame="stack", message=message)
    return result


def _raised(text: str, cause: str, blame: str) -> dict:
    return {
        "verdict": "fail",
        "stage": "generate",
        "cause": cause,
        "blame": blame,
        "message": f"Generating raised RuntimeError: {text}",
        "log": '  File "modeling.py", line 120, in forward\n' * 40 + f"RuntimeError: {text}",
    }


def _mismatch(chance: random.Random) -> dict:
    control = [round(chance.uniform(0.04, 0.07), 3) for _ in range(32)]
    errors = [round(each * (1 + 6 * math.tanh(at / 12)), 3) for at, each in enumerate(control)]
    detail = Detail(
        name="prompt 'english'",
        errors=errors,
        control=control,
        limits=[0.21] * 32,
        median_limit=0.1,
        forced=True,
        reference_text=" The river rises in the hills and runs south to the sea.",
        device_text=" The river rises in the north and runs down to the sea.",
    )
    return {
        "verdict": "fail",
        "stage": "compare",
        "cause": "mismatch",
        "blame": "device",
        "message": "On prompt 'english', the median logit error is 0.3, which is 3.0 times "
        "the 0.1 allowed.",
        "tolerance_used": 3.0,
        "evidence": "logits",
        "detail": detail,
    }


if __name__ == "__main__":
    write_fleet(Path(sys.argv[1]))
