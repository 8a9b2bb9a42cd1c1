"""The prefix cache over real kernels, on a tiny model of each kind of state.

Each answer is made to follow known tokens, so that transformers can judge all of its logits.
"""

from random import Random

import numpy as np
import pytest
from attrs import evolve

from magnitude.engine.core import EngineCore
from magnitude.engine.request import Request
from magnitude.interfaces.executor import MAX_LOGPROBS
from magnitude.kvcache import disk_folder as saving
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from tests.architectures import gemma_models
from tests.architectures.deepseek_models import published
from tests.architectures.deepseek_models import tiny_deepseek as deepseek
from tests.architectures.flash_models import tiny_flash
from tests.architectures.qwen_models import tiny_qwen
from tests.engine.test_core import Recorder, greedy, start_together
from tests.engine.traces import traces
from tests.support.guides import Masking
from tests.support.parity import exactness, rewritten

KINDS = {
    "plain": lambda _: tiny_qwen("qwen3"),
    "hybrid": lambda _: tiny_qwen("qwen3.5-text-yarn"),
    "windowed": lambda _: gemma_models.tiny("3-1B"),
    "latent": lambda root: deepseek("v2-lite", root),
    "compressed": lambda root: evolve(deepseek("v4", root), folder=published("v4", root)),
    "n-grams": lambda _: tiny_flash(),
}
SLOW = [pytest.param(kind, marks=pytest.mark.full_if_native) for kind in ("latent", "compressed")]
SLOW += [pytest.param("n-grams", marks=pytest.mark.full)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FOLDER", tmp_path / "prefixes")


class Following(Masking):
    def __init__(self, tokens, vocabulary):
        super().__init__()
        self._tokens, self._vocabulary = tokens, vocabulary

    def mask(self):
        return np.arange(self._vocabulary) == self._tokens[self.count]


class Judge(Recorder):
    def __init__(self, tiny, start, end, tolerance):
        super().__init__()
        self.request = Request(
            prompt=tiny.tokens[:start],
            max_tokens=end - start,
            logprobs=MAX_LOGPROBS,
            ignore_eos=True,
            guide=lambda *_: Following(tiny.tokens[start:], tiny.logits.shape[1]),
        )
        self._expected = tiny.logits[start - 1 : end - 1].astype(np.float64)
        self._allowed = 2 * tolerance * np.abs(tiny.logits).max()  # A logit's, and the total's.
        self._seen = []

    def __call__(self, event):
        self._seen += getattr(event, "logprobs", ())
        super().__call__(event)

    def check(self):
        assert self.outcome().finish_reason == "length"
        for row, seen in zip(self._expected, self._seen, strict=True):
            tokens, logprobs = zip(*seen.top, strict=True)
            expected = row[list(tokens)] - np.log(np.exp(row).sum())
            assert np.abs(expected - logprobs).max() <= self._allowed


@pytest.mark.parametrize("kind", ["plain", "hybrid", "windowed", *SLOW])
def test_cold_warm_restored_preempted_and_batched_answers_agree(kind, backend, tmp_path_factory):
    tiny = KINDS[kind](tmp_path_factory.getbasetemp())
    kv, tolerance = exactness(backend)
    options = EngineOptions(backend=backend, kv=kv, quantize="none", context=150)

    def cached(core, start, end):
        judge = Judge(tiny, start, end, tolerance)
        job = core.submit(judge.request, judge)
        judge.check()
        return job.usage.cached_tokens

    def together(core, *starts):
        judges = [Judge(tiny, start, len(tiny.tokens), tolerance) for start in starts]
        core.start([core._generation(judge.request, judge) for judge in judges])
        for judge in judges:
            judge.check()

    with EngineCore(load_model(tiny.folder, options), disk_bytes=10**9) as core:
        assert cached(core, 80, 100) == 0
        assert cached(core, 110, 120) == 99
        assert cached(core, 110, 115) == 109
    with EngineCore(load_model(tiny.folder, options), disk_bytes=10**9) as core:
        assert cached(core, 130, 140) >= 114
        together(core, 135, 140, 141)
    with EngineCore(load_model(tiny.folder, options)) as core:
        executor = core.model.executor
        groups = [(pool.retention, pool.page_bytes) for pool in executor.pools]
        one, short = (sequence_bytes(groups, length, executor.max_rows) for length in (150, 60))
        core.limit_state(max(one, 2 * short))
        together(core, 55, 60)
        assert core.preemptions


@pytest.mark.parametrize("kind", ["plain", "hybrid", "windowed", *SLOW])
def test_no_file_holds_the_prompts_ids(kind, backend, tmp_path, tmp_path_factory):
    tiny = KINDS[kind](tmp_path_factory.getbasetemp())
    options = EngineOptions(backend=backend, kv=exactness(backend)[0], quantize="none", context=150)
    with EngineCore(load_model(tiny.folder, options), disk_bytes=10**9) as core:
        core.complete(greedy(tiny.tokens[:130], 5))
    assert list((tmp_path / "prefixes").glob("*.page"))
    assert not traces(tmp_path / "prefixes", tiny.tokens[:130])


def test_saved_pages_serve_only_the_same_weights_settings_and_format(tmp_path):
    tiny = KINDS["plain"](None)
    folder = rewritten(tiny.folder, tmp_path / "model")

    def cached(kv="k8v4"):
        options = EngineOptions(backend="reference", kv=kv)
        with EngineCore(load_model(folder, options), disk_bytes=10**9) as core:
            recorder = Recorder()
            job = core.submit(greedy(tiny.tokens, 1), recorder)
            recorder.outcome()
            return bool(job.usage.cached_tokens)

    assert [cached(), cached(), cached("k8v8")] == [False, True, False]
    config = folder / "config.json"
    config.write_text(config.read_text().replace("5000.0", "5001.0"))
    assert [cached(), cached()] == [False, True]
    weights = folder / "model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    assert not cached()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["plain", "hybrid", "windowed"])
def test_eight_agents_on_seven_thousand_tokens(kind, native, tmp_path):
    longer = {"max_position_embeddings": 8192}
    folder = rewritten(KINDS[kind](None).folder, tmp_path / "model", config=lambda c: c | longer)
    random = Random(0)
    shared = random.choices(range(200), k=7000)
    prompts = [[*shared, agent, *random.choices(range(200), k=30)] for agent in range(8)]
    with EngineCore(load_model(folder, EngineOptions(backend=native, kv="k8v4"))) as core:
        requests = [greedy(p, 5, boundaries=[7000, len(p) - 4], ignore_eos=True) for p in prompts]
        recorders = start_together(core, requests)
        for recorder in recorders:
            assert not isinstance(ended := recorder.outcome(), Exception), ended
        paged = [a for a in core._scheduler.store.allocators if not hasattr(a.retention, "tokens")]
        assert all(np.count_nonzero(a.references) <= 7000 // 64 + 8 * 3 for a in paged)
        recorder = Recorder()
        history = [*prompts[3], *recorders[3].tokens]
        job = core.submit(greedy([*history, *range(50)], 1), recorder)
        recorder.outcome()
        assert job.usage.cached_tokens >= len(history) - 1
