"""Each family's drafter in whole requests, whose drafts are all verified and mostly rejected."""

from contextlib import closing

import pytest

from magnitude.engine.speculation.passes import run_passes
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.architectures import deepseek_models, gemma_models
from tests.architectures.qwen_models import tiny_qwen
from tests.drafters import test_deepseek_heads as deepseek
from tests.drafters import test_gemma_drafters as gemma
from tests.drafters import test_qwen_head as qwen
from tests.engine.test_prefixes_on_models import Judge
from tests.engine.test_speculation import Machine
from tests.support.edits import by_default
from tests.support.parity import exactness


def own_head(tiny, folder, expected):
    return tiny, folder, "auto", expected


def separate(target, draft, expected):
    tiny = gemma_models.tiny(target)
    return tiny, tiny.folder, draft, expected


def v4(make):
    return lambda root: own_head(deepseek_models.tiny_deepseek("v4", root), *make(root))


KINDS = {
    "qwen": lambda _: own_head(tiny_qwen("qwen3.5"), *qwen.with_head("qwen3.5")),
    "v3.2": lambda root: own_head(
        deepseek_models.tiny_deepseek("v3.2", root), *deepseek.latent_head("v3.2", root)
    ),
    "v4": v4(deepseek.v4_head),
    "v4-dspark": v4(deepseek.v4_dspark),
    "assistant": lambda _: separate(
        "4-E2B", gemma.assistant("E2B")[0], gemma.assistant_drafts("E2B")
    ),
    "gemma-dspark": lambda _: separate("4-12B", *gemma.dspark("12B")),
}


@pytest.mark.parametrize("kind", by_default(["qwen"], KINDS))
def test_logits_and_drafts_are_right_after_a_prefix_hit(kind, native, tmp_path_factory):
    tiny, target, draft, expected = KINDS[kind](tmp_path_factory.getbasetemp())
    kv, tolerance = exactness(native)
    options = EngineOptions(backend=native, kv=kv, quantize="none", draft=str(draft), context=150)
    last, seen = max(expected), []

    def propose(jobs, _):
        if not jobs[0].generated or jobs[0].room < 5:
            return {}
        state = jobs[0].sequence.state
        [rows] = run_passes(model, [(state, tiny.tokens[state.length])], 4)
        tokens = rows["tokens"].ravel().astype(int).tolist()[:4]
        if state.length == last:
            seen.append(tokens)
        return {jobs[0]: tokens}

    with closing(load_model(target, options)) as model:
        machine = Machine(model, passes=model.drafting.passes)
        machine.stepper.speculator.policy.propose = propose
        for _ in range(2):
            judge = Judge(tiny, 100, len(tiny.tokens), tolerance)
            for delta in machine.serve(judge.request)[0]:
                judge(delta)
            judge.check()
    usage = machine.jobs[0].usage
    assert usage.cached_tokens == 99 and usage.drafted > 100
    assert seen == [expected[last]["tokens"][:4]] * 2
