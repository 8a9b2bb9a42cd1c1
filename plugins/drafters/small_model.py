"""A smaller model with the same vocabulary, decoding greedily ahead of the target."""

from magnitude.api import Checkpoint, CheckpointError, Draft, DraftSource, apply, top_k

PASSES = 8


def build(source: DraftSource) -> Draft:
    graph = source.as_model()
    logits = graph.built["logits"]
    _require_same_vocabulary(source, logits.width)
    return Draft(
        context=[value for value in graph.values if value.op.written_state],
        tokens=top_k(logits, 1),
        scores=logits,
        confidence=1 / apply("exp", logits - logits.max()).sum(),
        passes=PASSES,
    )


def _require_same_vocabulary(source: DraftSource, width: int) -> None:
    """Tables are padded to different sizes, and each model may add special tokens of its own."""
    ours, theirs = _spellings(source.checkpoint), _spellings(source.target)
    refusal = f"{source.checkpoint.name} cannot draft for {source.target.name}"
    if not (ours and theirs):
        if width != (target := source.graph.built["logits"].width):
            raise CheckpointError(f"{refusal}: their vocabularies have {width} and {target} tokens")
        return
    for token, (mine, other) in enumerate(zip(ours, theirs, strict=False)):
        if mine and other and mine != other:
            raise CheckpointError(
                f"{refusal}: token {token} is {mine!r} in one, {other!r} in the other"
            )


def _spellings(checkpoint: Checkpoint) -> list[bytes]:
    tokenizer = checkpoint.load_tokenizer()
    if tokenizer is None:
        return []
    ids = range(tokenizer.size)
    return [b"" if tokenizer.is_special(token) else tokenizer.token_bytes(token) for token in ids]
