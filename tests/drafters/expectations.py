"""Turns an oracle's logits into what `check_drafter` expects, away from near ties."""

import torch

from magnitude.testing import check_drafter
from tests.support.near_ties import Calls, _tied
from tests.support.parity import exactness

STARTS = (1, 2, 38, 61, 64, 127)
"""No earlier pair; a window filling up; passes that cross a page's end, and start at one."""
PASSES = 4
GAP = 0.02


class NearTie(Exception):
    pass


def expectations(oracle):
    """`oracle(length)` at each start, or just after it where a choice is nearly tied."""
    expected = {}
    for start in STARTS:
        for length in range(start, start + 12):
            try:
                with torch.no_grad():
                    expected[length] = oracle(length)
                break
            except NearTie:
                continue
    assert len(expected) >= 4 and min(expected) < 8 and max(expected) > 64
    return expected


def decisively(forward, length, rows=1):
    """The result of `forward()`, if no router or indexer is near a tie in its last rows."""
    with Calls("topk") as calls:
        result = forward()
    if any(_tied(length, *args, **kwargs)[-rows:].any() for args, kwargs in calls.seen):
        raise NearTie
    return result


def best_token(scores):
    best, second = scores.topk(2).values
    if best - second < GAP * scores[scores != 0].std():
        raise NearTie
    return int(scores.argmax())


def chained(predict, hidden, tokens):
    """For a head with a cache of its own. `predict(tokens, states)` takes each token with the
    state before it, and gives the next states and the last row's logits."""

    def oracle(length):
        ids, states, rows = list(tokens[1 : length + 1]), hidden[:, :length], []
        for _ in range(PASSES):
            inputs = torch.tensor([ids]), states
            following, logits = decisively(lambda inputs=inputs: predict(*inputs), len(ids))
            rows.append(logits)
            ids.append(best_token(logits))
            states = torch.cat([states, following[:, -1:]], 1)
        scores = torch.stack(rows)
        confidence = scores.softmax(-1).amax(-1)
        return {"scores": scores, "tokens": ids[-PASSES:], "confidence": confidence}

    return expectations(oracle)


def dspark_heads(vocabulary, width, rank=32):
    return {
        "markov_head.markov_w1.weight": torch.randn(vocabulary, rank),
        "markov_head.markov_w2.weight": torch.randn(vocabulary, rank) * rank**-0.5,
        "confidence_head.proj.weight": torch.randn(1, width + rank) * width**-0.5,
    }


def markov_walk(heads, hidden, logits, anchor):
    table, output, judge = heads.values()
    tokens, scores, confidence = [anchor], [], []
    for state, row in zip(hidden, logits, strict=True):
        preceding = table[tokens[-1]]
        scores.append(row + output @ preceding)
        confidence.append((judge @ torch.cat([state, preceding])).sigmoid())
        tokens.append(best_token(scores[-1]))
    confidence = torch.cat(confidence)
    return {"scores": torch.stack(scores), "tokens": tokens[1:], "confidence": confidence}


def attending_to(memory, layers, forward):
    """Runs transformers' layers over context rows and then a block, with `memory` in place of the
    context rows at the input of each attention."""

    def replace(module, args, kwargs):
        rows = kwargs["hidden_states"][:, memory.shape[1] :]
        return args, kwargs | {"hidden_states": torch.cat([memory, rows], 1)}

    hooks = [each.self_attn.register_forward_pre_hook(replace, with_kwargs=True) for each in layers]
    try:
        return forward()
    finally:
        for hook in hooks:
            hook.remove()


def layer_outputs(tiny, layers):
    """What leaves each layer of the target."""
    outputs = []
    hooks = [each.register_forward_hook(lambda _, __, y: outputs.append(y)) for each in layers]
    with torch.no_grad():
        tiny.model(input_ids=torch.tensor([tiny.tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs


def check(target, draft, tiny, expected, backend):
    kv, tolerance = exactness(backend)
    options = {"backend": backend, "kv": kv, "tolerance": tolerance}
    return check_drafter(target, draft, tiny.tokens, expected, **options)
