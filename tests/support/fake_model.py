"""A model with no weights, for testing everything above the executor.

Its pages really hold the tokens written to them, and its logits are a hash of all the history that
its page tables show, so any mistake in a table changes the output. Its executor asserts the
contract.
"""

import re
import zlib

import numpy as np

from magnitude.engine.model import LoadedModel
from magnitude.graph.state import Paged, Recurrent, Window
from magnitude.interfaces.executor import Executor, PagePool

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
END_OF_TEXT, IM_START, IM_END = 256, 257, 258
VOCABULARY = 264  # Padded beyond the tokenizer, as real ones often are.
PLAIN = (Paged(),)
ALL_RETENTIONS = (Paged(), Paged(every=2), Window(70), Recurrent())
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_UNWRITTEN = -1


class FakeTokenizer:
    """One token a byte, then the special tokens, then any longer `pieces`."""

    bos_token = None
    eos_token = "<|im_end|>"

    def __init__(self, pieces=(), strips_leading_space=False):
        specials = [token.encode() for token in SPECIAL_TOKENS]
        self._bytes = [*(bytes([byte]) for byte in range(256)), *specials, *pieces]
        self.size = len(self._bytes)
        self.strips_leading_space = strips_leading_space

    def encode(self, text, *, add_special=True, parse_special=True):
        if not parse_special:
            return list(text.encode())
        parts = re.split(f"({'|'.join(map(re.escape, SPECIAL_TOKENS))})", text)
        return [
            token
            for part in parts
            for token in ([self.token_id(part)] if part in SPECIAL_TOKENS else part.encode())
        ]

    def token_bytes(self, token):
        return self._bytes[token] if 0 <= token < self.size else b""

    def is_special(self, token):
        return END_OF_TEXT <= token <= IM_END

    is_marker = is_special

    def token_id(self, text):
        data = text.encode()
        return self._bytes.index(data) if data in self._bytes else None

    def decode(self, tokens):
        """Keeps special tokens, unlike the real one, so that tests can read whole prompts."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")


class FakePool(PagePool):
    """A slot for each position, or a single one for a recurrent hash."""

    def __init__(self, retention, page_bytes):
        self.retention = retention
        self.slots = 1 if isinstance(retention, Recurrent) else retention.page_tokens
        self.page_bytes = page_bytes
        self.pages = {}

    def commit(self, page):
        assert page not in self.pages, "committed twice"
        assert all(lower in self.pages for lower in range(page)), "not the lowest free page"
        self.pages[page] = np.full(self.slots, _UNWRITTEN, np.int64)

    def release(self, page):
        del self.pages[page]

    def copy(self, source, target):
        self.pages[target][:] = self.pages[source]

    def read(self, page):
        return self.pages[page].tobytes().ljust(self.page_bytes, b"\0")

    def write(self, page, data):
        self.pages[page][:] = np.frombuffer(data, np.int64, self.slots)


class FakeExecutor(Executor):
    def __init__(self, retentions=PLAIN, max_rows=32, max_outputs=8, script=None):
        self.pools = [FakePool(each, 1000 + 100 * index) for index, each in enumerate(retentions)]
        self.max_rows = max_rows
        self.max_outputs = max_outputs
        self.steps = []
        """The spans of every step so far."""
        self.before_step = lambda spans: None
        """Replace it to block, slow down or fail a step."""
        self.closed = False
        self._script = script
        self._rest_of_reply = {}

    @property
    def committed_bytes(self):
        return sum(len(pool.pages) * pool.page_bytes for pool in self.pools)

    def run(self, spans):
        assert not self.closed
        self.before_step(spans)
        self._check(spans)
        self.steps.append(list(spans))
        rows = []
        for span in spans:
            views = [
                _run_group(pool, table, span)
                for pool, table in zip(self.pools, span.tables, strict=True)
            ]
            rows += [self._logits(row) for row in zip(*views, strict=True)]
        return {"logits": np.array(rows, np.float32).reshape(len(rows), VOCABULARY)}

    def close(self):
        self.closed = True

    def expected_logits(self, history):
        """What `run` should give after these tokens, worked out with no pages."""
        views = []
        for pool in self.pools:
            if isinstance(pool.retention, Recurrent):
                views.append([_fold(0, history)])
            else:
                views.append(history[_oldest_visible(pool.retention, len(history) - 1) :])
        return _hashed_logits(views)

    def expected_greedy(self, prompt, count):
        history = list(prompt)
        for _ in range(count):
            history.append(int(self.expected_logits(history).argmax()))
        return history[len(prompt) :]

    def _logits(self, views):
        logits = _hashed_logits(views)
        if self._script:
            history = tuple(views[0].tolist())
            rest = self._rest_of_reply.get(history) or self._script(history)
            self._rest_of_reply[(*history, rest[0])] = rest[1:]
            logits[rest[0]] = 60
        return logits

    def _check(self, spans):
        assert 0 < len(spans) <= self.max_outputs
        assert sum(len(span.tokens) for span in spans) <= self.max_rows
        assert sum(span.outputs for span in spans) <= self.max_outputs
        assert all(0 <= token < VOCABULARY for span in spans for token in span.tokens)
        for index, pool in enumerate(self.pools):
            held = [page for span in spans for page in span.tables[index].pages]
            for span in spans:
                table = span.tables[index]
                recurrent = isinstance(pool.retention, Recurrent)
                written = table.pages[0 if recurrent else span.start // pool.slots - table.first :]
                assert all(held.count(page) == 1 for page in written), "wrote a shared page"


def _run_group(pool, table, span):
    """Write the span, and return what each of its output rows sees."""
    end = span.start + len(span.tokens)
    pages = [pool.pages[page] for page in table.pages]
    if isinstance(pool.retention, Recurrent):
        assert len(pages) == 1 + span.speculative
        states = [int(pages[0][0]) if span.start else 0]
        for token in span.tokens:
            states.append(_fold(states[-1], [token]))
        for page, state in zip(pages, states[-len(pages) :], strict=True):
            page[0] = state
        return [[state] for state in states[len(states) - span.outputs :]]
    base = table.first * pool.slots
    assert base <= _oldest_visible(pool.retention, span.start), "the table starts too late"
    for offset, token in enumerate(span.tokens, span.start - base):
        pages[offset // pool.slots][offset % pool.slots] = token
    entries = np.concatenate(pages)
    return [
        entries[_oldest_visible(pool.retention, position) - base : position + 1 - base]
        for position in range(end - span.outputs, end)
    ]


def _oldest_visible(retention, position):
    return max(0, position - retention.tokens + 1) if isinstance(retention, Window) else 0


def _fold(state, tokens):
    for token in tokens:
        state = (state * 1_000_003 + int(token) + 1) % (2**61 - 1)
    return state


def _hashed_logits(views):
    key = [zlib.crc32(np.asarray(view, np.int64).tobytes()) for view in views]
    logits = np.random.default_rng(key).standard_normal(VOCABULARY, np.float32)
    logits[ord("a") : ord("z") + 1] += 30
    return logits


def fake_model(
    reply=None,
    *,
    retentions=PLAIN,
    context=1024,
    state_budget=10**9,
    max_rows=32,
    max_outputs=8,
    tokenizer=True,
    chat_template=CHATML,
    sampling=None,
    name="fake",
):
    """A `LoadedModel` whose `executor` is a `FakeExecutor`.

    Without `reply` it writes lowercase letters and never stops. Otherwise it answers every prompt
    with `reply` and then `<|im_end|>`; `reply` is a text, token ids, or a function from the
    prompt's text to either. `tokenizer` is True, None or a tokenizer.
    """
    if tokenizer is True:
        tokenizer = FakeTokenizer()
    codec = tokenizer or FakeTokenizer()

    def script(prompt):
        answer = reply(codec.decode(prompt)) if callable(reply) else reply
        return (*(codec.encode(answer) if isinstance(answer, str) else answer), IM_END)

    assert reply is None or retentions[0] == Paged(), "a script reads the first group's history"
    executor = FakeExecutor(retentions, max_rows, max_outputs, None if reply is None else script)
    return LoadedModel(
        name=name,
        executor=executor,
        vocabulary=VOCABULARY,
        context=context,
        state_budget=state_budget,
        tokenizer=tokenizer or None,
        chat_template=chat_template,
        stop_tokens=frozenset({END_OF_TEXT, IM_END}),
        sampling=sampling or {},
        settings={
            "backend": "fake",
            "device": "none",
            "kv": "exact",
            "quantize": "none",
            "threads": 1,
        },
        active_weight_bytes=10**6,
        measure_bandwidth=lambda: 1e10,
        close=executor.close,
        identity=lambda: name,
    )
