"""The tests that hold for any GPU, with this folder's `device`."""

from tests.gpus.sampling import (  # noqa: F401
    test_a_logit_that_is_no_number_samples_nothing,
    test_a_mask_limits_only_its_own_row,
    test_a_step_can_read_the_tokens_of_one_that_is_still_running,
    test_each_span_has_its_own_inputs_and_gets_tokens_or_rows,
    test_it_samples_what_the_engine_would,
    test_logprobs_are_of_the_models_own_distribution,
    test_penalties_are_the_engines_after_each_token_of_a_draft,
)
