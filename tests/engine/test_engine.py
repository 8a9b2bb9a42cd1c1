import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from attrs import evolve

import magnitude
from magnitude import ContextOverflowError, Engine, RequestError
from magnitude.catalog.resolve import open_checkpoint
from magnitude.engine.core import EngineCore
from tests.support.fake_model import ALL_RETENTIONS, IM_END, fake_model
from tests.support.resources import ROOT, hub_folder


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "naïve 🙂 text", "stop"),
        ({"stop": "🙂 t"}, "naïve ", "stop"),
        ({"stop": ["texture"]}, "naïve 🙂 text", "stop"),
        ({"stop": "ve!", "max_tokens": 6}, "naïve", "length"),
        ({"stop": "ve", "max_tokens": 6}, "naï", "stop"),
    ],
)
def test_streamed_and_whole_answers_agree(options, text, reason):
    with Engine(fake_model("naïve 🙂 text")) as engine:
        whole = engine.generate("Say", **options)
        deltas = list(engine.generate("Say", stream=True, **options))
    assert (whole.text, whole.finish_reason, whole.prompt_tokens) == (text, reason, 3)
    assert whole.logprobs is None
    assert "".join(delta.text for delta in deltas) == text
    assert [token for delta in deltas for token in delta.tokens] == whole.tokens
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]


def test_chat_applies_the_template_and_starts_a_new_text():
    model = fake_model(lambda prompt: f" {prompt!r}".replace("|", ""))
    model.tokenizer.strips_leading_space = True
    with Engine(model) as engine:
        answer = engine.chat([{"role": "user", "content": "Hi"}])
        assert answer.text == repr("<im_start>user\nHi<im_end>\n<im_start>assistant\n")
        assert answer.tokens[-1] == IM_END
        assert engine.generate("x").text == " 'x'"


def test_token_ids_work_without_a_tokenizer():
    model = fake_model(tokenizer=None, sampling={"temperature": 0})
    with Engine(model) as engine:
        answer = engine.generate(np.array([1, 2]), max_tokens=5)
        assert (answer.text, answer.tokens) == ("", model.executor.expected_greedy([1, 2], 5))
        with pytest.raises(RequestError, match="no tokenizer"):
            engine.generate("text")


def test_the_tokenizer_is_that_of_transformers():
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(hub_folder())
    ours = open_checkpoint(hub_folder()).load_tokenizer()
    text = "<|im_start|> naïve 🙂\n  x<|im_end|>"
    with Engine(evolve(fake_model(tokenizer=ours), vocabulary=ours.size)) as engine:
        assert (ids := engine.tokenize(text)) == theirs.encode(text)
        plain = theirs.encode(text, split_special_tokens=True)
        assert engine.tokenize(text, parse_special=False) == plain != ids
        assert engine.detokenize(np.array(ids)) == text
        assert engine.detokenize(ids, skip_special=True) == " naïve 🙂\n  x"
        assert (engine.tokenize(""), engine.detokenize([])) == ([], "")
        for wrong in ([-1], [ours.size], "text"):
            with pytest.raises(RequestError, match="token_ids"):
                engine.detokenize(wrong)
        with pytest.raises(RequestError, match="must be a string"):
            engine.tokenize(["a"])


def test_logits_come_through_the_cache_up_to_the_whole_context():
    model = fake_model(retentions=ALL_RETENTIONS, context=150)
    tokens = list(range(150))
    with Engine(model) as engine:
        logits = engine.logits(tokens)
        assert engine.context == 150
        with pytest.raises(ContextOverflowError):
            engine.logits([*tokens, 1])
        with pytest.raises(RequestError, match="token_ids"):
            engine.logits([-1])
    assert logits.dtype == np.float32
    assert np.array_equal(
        logits, [model.executor.expected_logits(tokens[: at + 1]) for at in tokens]
    )


def test_a_huge_text_is_refused_without_being_tokenized_whole(monkeypatch):
    model, lengths = fake_model(), []
    encode = type(model.tokenizer).encode

    def measuring(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(model.tokenizer), "encode", measuring)
    with Engine(model) as engine, pytest.raises(ContextOverflowError):
        engine.generate("ab " * 50_000)
    assert max(lengths) < 150_000


def test_logprobs_are_the_models_own():
    model = fake_model()
    with Engine(model) as engine:
        answer = engine.generate([1], max_tokens=1, logprobs=2, temperature=0.1, logit_bias={0: 99})
    logits = model.executor.expected_logits([1])
    (entry,) = answer.logprobs
    assert answer.tokens == [entry.token] == [0]
    assert entry.logprob == pytest.approx(logits[0] - np.logaddexp.reduce(logits), abs=1e-4)
    assert [token for token, _ in entry.top] == np.argsort(-logits)[:2].tolist()


def test_mistakes_are_named():
    with Engine(fake_model()) as engine:
        with pytest.raises(RequestError, match="unknown option temprature"):
            engine.generate("x", temprature=None)
        with pytest.raises(RequestError, match="at least one token"):
            engine.generate("")


def test_threads_get_their_own_answers():
    model = fake_model(retentions=ALL_RETENTIONS, state_budget=20_000)
    prompts = [[index] * 50 for index in range(16)]
    with Engine(model) as engine, ThreadPoolExecutor(16) as threads:
        answers = list(
            threads.map(lambda prompt: engine.generate(prompt, max_tokens=20, top_k=1), prompts)
        )
    assert [each.tokens for each in answers] == [
        model.executor.expected_greedy(p, 20) for p in prompts
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda engine: engine.generate([1]),
        lambda engine: list(engine.generate([1], stream=True)),
        lambda engine: engine.logits([1] * 100),
    ],
    ids=["generate", "stream", "logits"],
)
@pytest.mark.parametrize("early", [False, True], ids=["waiting", "still submitting"])
def test_ctrl_c_cancels_a_blocking_call(call, early, monkeypatch):
    model = fake_model()
    interrupted, waiting, start = threading.Event(), threading.Event(), EngineCore.start

    def linger(*arguments):
        start(*arguments)
        while early and not interrupted.is_set():
            waiting.set()
            time.sleep(0.001)

    class Watched(SimpleQueue):
        def get(self, **options):
            waiting.set()
            return super().get(timeout=0.01)

    def interrupt(spans):
        if not interrupted.is_set():
            assert waiting.wait(30)
            signal.raise_signal(signal.SIGINT)
            assert interrupted.wait(30)

    monkeypatch.setattr(EngineCore, "start", linger)
    model.executor.before_step = interrupt
    # A process started in the background inherits SIGINT as ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Engine(model) as engine:
            for module in ("engine.core", "engine.stream", "llm.batch"):
                monkeypatch.setattr(f"magnitude.{module}.SimpleQueue", Watched)
            with pytest.raises(KeyboardInterrupt):
                call(engine)
            interrupted.set()
            engine.generate([2], max_tokens=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [len(spans) for spans in model.executor.steps] == [1, 1]
    assert model.executor.committed_bytes == 0


def test_a_dropped_engine_is_closed_once_its_stream_is_gone():
    model = fake_model()
    stream = Engine(model).generate("x", max_tokens=30, stream=True)
    assert len(list(stream)) == 30
    assert not model.executor.closed
    del stream
    assert model.executor.closed


@pytest.mark.parametrize(
    "start",
    ["EngineCore(model).stream(Request(prompt=[1]))", "Engine(model).generate([1], stream=True)"],
)
def test_exit_closes_a_busy_engine_that_was_forgotten(start):
    result = python(
        "import attrs\n"
        "from magnitude.llm.engine import Engine, EngineCore\n"
        "from magnitude.engine.request import Request\n"
        "from tests.support.fake_model import fake_model\n"
        "model = attrs.evolve(fake_model(context=10**7), close=lambda: print('closed'))\n"
        f"stream = {start}\n"
        "next(stream)\n"
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "closed\n", "")


def test_importing_the_package_loads_nothing_heavy():
    result = python("import sys, magnitude; print({'numpy', 'attrs'} & set(sys.modules))")
    assert result.stdout == "set()\n"
    assert all(hasattr(magnitude, name) for name in magnitude.__all__)
