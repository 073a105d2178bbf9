"""The order of the stages in the samplers of known engines, as their sources have it."""

from __future__ import annotations

from ...protocol.replies import ReplyAbilities, SamplerStage

_REPETITION, _TEMPERATURE = SamplerStage.REPETITION_PENALTY, SamplerStage.TEMPERATURE
_TOP_K, _TOP_P, _MIN_P = SamplerStage.TOP_K, SamplerStage.TOP_P, SamplerStage.MIN_P

PENALTIES = [_REPETITION, SamplerStage.FREQUENCY_PENALTY, SamplerStage.PRESENCE_PENALTY]
VLLM = ReplyAbilities([*PENALTIES, _TEMPERATURE, _MIN_P, _TOP_K, _TOP_P], [_REPETITION])
# It makes all cuts on the whole distribution, which is the same as making top-p's first.
SGLANG = ReplyAbilities([*PENALTIES, _TEMPERATURE, _TOP_P, _TOP_K, _MIN_P])
MLX = ReplyAbilities([_TOP_P, _MIN_P, _TOP_K, _TEMPERATURE])
CHATGLM_CPP = ReplyAbilities([_REPETITION, _TEMPERATURE, _TOP_K, _TOP_P], [_REPETITION])
