"""Quantized files on the `cpu` backend, against llama-perplexity. `-s` shows the figures."""

import re
import subprocess

import numpy as np
import pytest

import magnitude
from magnitude.utils.system import usable_cores
from tests.accuracy.scoring import surprises
from tests.support.resources import peer, peer_gguf, pinned_prose

CHUNKS, CHUNK_TOKENS = 4, 512


def peer_perplexity(model, text, saved):
    """llama.cpp's figure, and the chunks of tokens that it scored."""
    command = [peer("bin/llama-perplexity"), "--model", model, "--file", text]
    command += ["--ctx-size", CHUNK_TOKENS, "--chunks", CHUNKS, "--threads", usable_cores()]
    command += ["--save-all-logits", saved]
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    (figure,) = re.findall(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    # After eight bytes of magic: the chunk length, the vocabulary, the chunk count, the tokens.
    words = np.fromfile(saved, np.int32, 3 + CHUNKS * CHUNK_TOKENS, offset=8)
    saved.unlink()
    assert (words[0], words[2]) == (CHUNK_TOKENS, CHUNKS)
    return float(figure), words[3:].reshape(CHUNKS, CHUNK_TOKENS).tolist()


@pytest.mark.parametrize(
    ("size", "quant"),
    [
        ("135M", "q4_k_m"),
        ("135M", "q8_0"),
        ("360M", "q8_0"),
        ("1.7B", "q4_k_m"),
    ],
)
@pytest.mark.full
def test_perplexity_is_within_one_percent_of_llama_cpp(size, quant, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(pinned_prose(), "utf-8")
    model = peer_gguf(quant, f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    want, chunks = peer_perplexity(model, text, tmp_path / "logits")
    got = perplexity(model, chunks, backend="cpu", kv="f16")
    print(f"\nperplexity {got:.4f}, llama.cpp {want:.4f} ({got / want - 1:+.2%})")
    if size == "1.7B":
        # Here it is llama.cpp that strays, so the file's exact arithmetic decides.
        exact = perplexity(model, chunks, backend="reference", kv="f32")
        print(f"in float32 {exact:.4f} ({got / exact - 1:+.2%})")
        assert abs(got - exact) < abs(want - exact)
        want = exact
    assert got == pytest.approx(want, rel=0.01)


def perplexity(model, chunks, **options):
    half = CHUNK_TOKENS // 2  # llama.cpp scores only the second half of a chunk
    with magnitude.load(model, **options) as engine:
        scores = [surprises(engine.logits(chunk)[half:-1], chunk[half + 1 :]) for chunk in chunks]
    return np.exp(np.mean(scores))
