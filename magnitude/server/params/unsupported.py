"""Other servers' fields that would change the answer, and that Magnitude cannot apply.

Each is refused unless its value asks for nothing, since some clients send a whole panel of
settings. What only tunes one of these, as `mirostat_tau` does, needs no entry.
"""

from collections.abc import Callable, Mapping
from typing import Any

from magnitude.server.params.fields import Fields
from magnitude.server.params.spellings import spelled

Neutral = Callable[[Any], bool]
"""Whether a field's value asks for nothing."""

_ORDERED = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}
"""The samplers whose order could matter here, by llama.cpp's letters."""


def one_of(*values: object) -> Neutral:
    return lambda value: value in values


def empty(value: object) -> bool:
    return not value


def _not_positive(value: object) -> bool:
    return isinstance(value, int | float) and value <= 0


def _negative(value: object) -> bool:
    return isinstance(value, int | float) and value < 0


def _usual_order(samplers: object) -> bool:
    """Panels send their server's own order, which has the temperature either first or last."""
    if not isinstance(samplers, str | list):
        return False
    names = map(_ORDERED.get, samplers) if isinstance(samplers, str) else samplers
    usual = list(_ORDERED.values())
    return not samplers or [n for n in names if n in usual] in (usual, usual[-1:] + usual[:-1])


def _all(neutral: Neutral, names: str) -> dict[str, Neutral]:
    return dict.fromkeys(names.split(), neutral)


_SAMPLERS = {
    **_all(
        empty,
        """mirostat mirostat_mode dry_multiplier xtc_probability top_a dynatemp_range
        dynamic_temperature dynatemp_mode smoothing_factor skew epsilon_cutoff eta_cutoff
        penalty_alpha no_repeat_ngram_size repetition_decay repetition_detection use_beam_search
        negative_prompt watermark watermarking logits_processors custom_logit_processor
        custom_params vllm_xargs token_healing""",
    ),
    **_all(
        one_of(1),
        """typical_p typical typ_p tfs tfs_z num_beams length_penalty guidance_scale
        encoder_repetition_penalty""",
    ),
    **_all(_not_positive, "top_n_sigma nsigma"),
    **_all(_usual_order, "samplers sampler_priority"),
    "sampler_order": one_of([], [6, 0, 1, 3, 4, 2, 5]),
    "adaptive_target": _negative,
    "min_keep": one_of(0, 1),
    "penalize_nl": one_of(True),
}
_CONSTRAINTS = _all(
    empty,
    """grammar grammar_string ebnf regex structural_tag guided_choice guided_grammar guided_regex
    guided_whitespace_pattern structured_outputs.choice structured_outputs.regex
    structured_outputs.grammar structured_outputs.structural_tag
    structured_outputs.whitespace_pattern structured_outputs.disable_any_whitespace
    structured_outputs.disable_additional_properties allowed_token_ids bad_words bad_words_ids
    banned_strings banned_tokens custom_token_bans suppress_tokens begin_suppress_tokens
    sequence_bias top_h""",
)
_ENDINGS = {
    **_all(
        empty,
        """min_tokens min_new_tokens min_length stop_token_ids stop_regex n_indent eos_token_id
        include_stop_str_in_output no_stop_trim reasoning_budget_message
        reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags""",
    ),
    "t_max_predict_ms": _not_positive,
}
_PROMPTS = {
    **_all(
        empty,
        """suffix input_prefix input_suffix input_extra chat_template template raw documents images
        input_ids prompt_embeds system_prompt lora lora_path lora_request functions plugins
        integrations mcp_servers container compaction thread.previous_message_id task""",
    ),
    "web_search_options": one_of(),
    "function_call": one_of("none", "auto"),
    "add_bos_token": one_of(True),
    "truncate_prompt_tokens": _negative,
}
_OUTPUTS = {
    **_all(empty, "echo logprob_token_ids post_sampling_probs"),
    **_all(one_of(), "audio prompt_logprobs"),
    **_all(one_of(True), "skip_special_tokens separate_reasoning"),
    "modalities": one_of([], ["text"]),
    "reasoning_format": one_of("auto", "deepseek", "parsed"),
}
UNSUPPORTED: Mapping[str, Neutral] = _SAMPLERS | _CONSTRAINTS | _ENDINGS | _PROMPTS | _OUTPUTS


def refuse(body: Fields, unsupported: Mapping[str, Neutral], where: str = "") -> None:
    for name, neutral in unsupported.items():
        for given in spelled(body, [name]):
            if not neutral(given.value):
                raise given.error(f"is not supported {where}".rstrip())
