"""Images beside the prefix cache, other sequences and the memory's limit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import pytest
from attrs import evolve

import magnitude
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.messages.reader import read_conversation
from magnitude.engine import images, vision
from magnitude.engine.core import EngineCore
from magnitude.engine.encoding import EncoderRunner
from magnitude.engine.request import Request, SamplingParams
from magnitude.engine.stream import DeltaStream, receive
from magnitude.interfaces.executor import Capabilities
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude.loader.vision import Tower
from magnitude_plugins.backends.cpu.device import CpuDevice
from tests.support.parity import rewritten
from tests.vision.models import as_sent, data_url, gemma3, gemma4_12b, picture, qwen, saved, user

LONG = "Some words, so that a prefix is worth keeping. " * 8
OPTIONS = EngineOptions(backend="cpu", kv="f16", quantize="none", context=2048)
TOOL = {"type": "function", "function": {"name": "look"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [TOOL | {"id": "a"}]}


class Seer:
    """An engine that counts the images that it decodes and encodes."""

    def __init__(self, monkeypatch, family=qwen, **options):
        self.decoded, self.encoded, self.gate = [], [], threading.Event()
        self.gate.set()
        decode, encode = images._decode, vision.ImageEncoder._encode

        def counted(encoder, image, *runners):
            self.encoded.append(image)
            assert self.gate.wait(60)
            return encode(encoder, image, *runners)

        monkeypatch.setattr(images, "_decode", lambda file: self.decoded.append(0) or decode(file))
        monkeypatch.setattr(vision.ImageEncoder, "_encode", counted)
        for name in ("_sizes", "_just_decoded"):
            monkeypatch.setattr(images, name, images.SizedLru())
        self.core = EngineCore(load_model(family().folder, OPTIONS, tune=False), **options)
        self.chat, self.close = ChatFormat(self.core.model), self.core.close

    def request(self, messages, tokens=6):
        prompt = self.chat.prepare(read_conversation(as_sent(messages)))
        greedy = SamplingParams(temperature=0)
        request = Request(prompt=prompt.tokens, sampling=greedy, max_tokens=tokens, ignore_eos=True)
        return evolve(request, inputs=prompt.inputs, boundaries=prompt.boundaries)

    def ask(self, messages, tokens=6):
        """The reply's tokens, and how many of the prompt's were cached."""
        jobs, request = [], self.request(messages, tokens)
        deltas = DeltaStream(lambda *to: jobs.append(self.core.submit(request, *to)))
        return [token for delta in deltas for token in delta.tokens], jobs[0].usage.cached_tokens


@pytest.fixture
def seer(monkeypatch):
    with closing(Seer(monkeypatch)) as own:
        yield own


def about(seed):
    return [user(LONG, picture(100, 70, seed), "What is it?")]


def test_the_reply_is_transformers_and_text_loads_no_tower(seer):
    seer.ask([user(LONG)])
    assert seer.core.model.vision._runners is None
    given = qwen().process(about(0))
    expected = qwen().model.generate(**given, max_new_tokens=12, do_sample=False)
    assert seer.ask(about(0), 12)[0] == expected[0, -12:].tolist()


@pytest.mark.parametrize("family", [gemma3, gemma4_12b])
def test_bidirectional_images_are_batched_and_cached_like_any(family, monkeypatch):
    chats = [[user(LONG, picture(330, 190, seed), picture(90, 80), "What?")] for seed in range(3)]
    with closing(Seer(monkeypatch, family)) as seer, ThreadPoolExecutor(3) as threads:
        replies = [reply for reply, _ in threads.map(lambda chat: seer.ask(chat, 1), chats)]
        assert replies == [[family().expected(chat)[1][-1].argmax()] for chat in chats]
        edited = [user(LONG, picture(330, 190), picture(90, 80), "Why is that?")]
        reply, cached = seer.ask(edited, 1)
        assert reply == [family().expected(edited)[1][-1].argmax()] and cached > len(LONG)


def test_a_history_is_neither_decoded_nor_encoded_again(seer):
    length = len(seer.request(about(0)).prompt)
    seer.ask(about(0))
    seer.core.model.vision._encoded = vision.SizedLru()
    _, cached = seer.ask([*about(0), {"role": "assistant", "content": "A."}, user("And?")])
    assert cached > length - 30 and len(seer.decoded) == len(seer.encoded) == 1


def test_another_image_of_the_same_size_shares_nothing(seer, monkeypatch):
    first, _ = seer.ask(about(0))
    second, cached = seer.ask(about(1))
    with closing(Seer(monkeypatch)) as fresh:
        assert first != second == fresh.ask(about(1))[0]
    assert cached <= seer.request(about(1)).inputs[0].positions.start


def test_another_question_resumes_at_the_end_of_the_same_image(seer):
    asked, other = ([user(LONG * 3, picture(160, 120), text)] for text in ("What is it?", "Why?"))
    seer.ask(asked)
    reply, cached = seer.ask(other, 1)
    assert cached == seer.request(other).inputs[0].positions.stop
    assert reply == [qwen().expected(other)[1][-1].argmax()]


def test_the_disk_cache_spares_encoding_after_a_restart(monkeypatch):
    messages = [user(picture(100, 70, 5), LONG * 3)]
    with closing(Seer(monkeypatch, disk_bytes=2**30)) as first:
        expected, _ = first.ask(messages)
    with closing(Seer(monkeypatch, disk_bytes=2**30)) as second:
        reply, cached = second.ask(messages)
        assert reply == expected and cached > 1000 and not second.encoded
        assert second.ask([user(picture(100, 70, 6), LONG * 3)])[1] < 10


def test_others_go_on_while_an_image_is_encoded_once_for_all(seer):
    alone = seer.ask([user("Hello")], 20)[0]
    seer.gate.clear()
    with ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(seer.ask, [user(text, picture(100, 70))]) for text in "AB"]
        while seer.core.stats().running < 2 or not seer.encoded:
            assert not any(job.done() for job in waiting)
        assert seer.ask([user("Hello")], 20)[0] == alone and seer.ask([user(LONG * 3)])[0]
        seer.gate.set()
        assert all(len(job.result()[0]) == 6 for job in waiting) and len(seer.encoded) == 1


def test_a_preempted_sequence_comes_to_the_same_reply(seer):
    chats = [[user(picture(100, 70, seed), "What?")] for seed in range(3)]
    expected = [seer.ask(chat, 300)[0] for chat in chats]
    store = seer.core._scheduler.store
    two = 2 * sequence_bytes(store.groups, 300, seer.core.model.executor.max_rows)
    seer.core.limit_state(seer.core.model.vision._reserved + two)
    with ThreadPoolExecutor(3) as threads:
        found = [reply for reply, _ in threads.map(lambda chat: seer.ask(chat, 300), chats)]
    assert seer.core.preemptions and [r[:40] for r in found] == [r[:40] for r in expected]


def test_the_tower_borrows_from_the_budget_and_gives_it_back(seer):
    encoder, store = seer.core.model.vision, seer.core._scheduler.store
    needed = encoder._loader.needed_bytes()
    short, long = (sequence_bytes(store.groups, tokens, 512) for tokens in (640, 2048))
    seer.core.limit_state(needed - 1)
    with pytest.raises(magnitude.InsufficientMemoryError, match="seeing an image takes"):
        seer.ask(about(0))
    seer.core.limit_state(needed + short)
    expected, _ = seer.ask(about(0))
    assert encoder._runners and needed <= store.used_bytes <= needed + short < needed + long
    assert seer.ask([user(LONG * 5)])[0] and not encoder._runners and store.used_bytes < needed
    assert seer.ask(about(1))[0] != expected and encoder._runners


def test_an_image_waits_for_memory_that_other_requests_hold(seer):
    expected, _ = seer.ask(about(0))
    (encoder := seer.core.model.vision).unload()
    encoder._encoded, groups = vision.SizedLru(), seer.core._scheduler.store.groups
    seer.core._cache.clear()
    needed, other = encoder._loader.needed_bytes(), seer.request([user(LONG * 4)], 40)
    seer.core.limit_state(needed + sequence_bytes(groups, 1024, 512))
    executor, jobs, events = seer.core.model.executor, [], SimpleQueue()
    run, second = executor.run, seer.request(about(0))

    def run_and_submit(spans):
        if spans[0].start >= len(other.prompt) and not jobs:
            jobs.append(seer.core.submit(second, events.put))
        return run(spans)

    executor.run = run_and_submit
    assert len(seer.core.complete(other)) == 40
    assert [receive(events).tokens[0] for _ in expected] == expected and seer.core.preemptions


def test_closing_does_not_wait_for_the_rest_of_an_image(monkeypatch):
    def counted(runner, items):
        for output in run(runner, items):
            outputs.append(output)
            yield output

    outputs, run = [], EncoderRunner.run
    monkeypatch.setattr(EncoderRunner, "run", counted)
    with closing(Seer(monkeypatch, gemma3)) as seer:
        seer.gate.clear()
        with closing(seer.core.stream(seer.request([user(picture(600, 150))]))):
            while not seer.encoded:
                assert seer.core.busy
            threading.Thread(target=seer.close).start()
            while not seer.core.model.vision._closing:
                assert seer.core._thread.is_alive()
            seer.gate.set()
    assert len(outputs) == 1


def test_a_gpu_without_room_leaves_images_to_the_cpu_until_it_has_some(seer, monkeypatch):
    loads, load = [], Tower.load
    monkeypatch.setattr(Tower, "load", lambda *given: loads.append(given[1]) or load(*given))
    expected, _ = seer.ask(about(0))
    (encoder := seer.core.model.vision).unload()
    encoder._loader._on_gpu, encoder._encoded = True, vision.SizedLru()
    seer.core._cache.clear()
    seer.core.limit_state(encoder._loader.needed_bytes() - 1)
    assert seer.ask(about(0)) == (expected, 0) and encoder._reserved == 0
    assert seer.ask(about(1))[0] and loads == [False, True]
    seer.core.limit_state(2**30)
    assert seer.ask(about(2))[0] and loads == [False, True, False] and encoder._reserved


def test_a_tower_that_fails_to_load_fails_only_its_request(seer, monkeypatch):
    def fail(*_):
        raise magnitude.CheckpointError("the file was changed")

    with monkeypatch.context() as patch:
        patch.setattr(Tower, "load", fail)
        with pytest.raises(magnitude.CheckpointError, match="the file was changed"):
            seer.ask(about(0))
        assert seer.ask([user("Hello")])[0]
    assert seer.ask(about(0))[0]


def test_an_unusable_tower_leaves_a_model_that_reads_text(tmp_path):
    def without_a_bias(tensors):
        return {name: t for name, t in tensors.items() if not name.endswith("0.norm1.bias")}

    folder = rewritten(qwen().folder, tmp_path / "model", without_a_bias)
    with magnitude.load(folder, backend="reference", quantize="none", kv="f32") as engine:
        assert engine.chat([user("Hello")], max_tokens=1).tokens
        with pytest.raises(magnitude.RequestError, match="cannot see images"):
            engine.chat(as_sent(about(0)))


def test_where_images_go_and_what_becomes_of_bad_ones(seer):
    def rendered(*messages):
        return seer.chat.render(read_conversation(messages, tools=[TOOL]))

    good, bad = ({"type": "image", "image": file} for file in (saved(picture(64, 64)), b"junk"))
    seen = f"<|vision_start|>{'<|image_pad|>' * 64}<|vision_end|>"
    result = {"role": "tool", "content": [bad, {"type": "text", "text": "and"}, good]}
    notice = "[image omitted: it is not a PNG, JPEG, WebP or GIF file]"
    assert f"{notice}and{seen}\n</tool_response>" in rendered(user("Look."), CALL, result)
    old, reply = {"role": "user", "content": [bad]}, {"role": "assistant", "content": "No."}
    assert notice in rendered(old, reply, user("Again."))
    assert seen not in rendered({"role": "system", "content": [good]}, user("Hi."))
    ollamas = {"role": "user", "content": "Hi.", "images": [data_url(good["image"])] * 2}
    assert f"Hi.{seen}{seen}<|im_end|>" in rendered(ollamas)
    with pytest.raises(
        magnitude.RequestError, match=r"messages\[0\].content\[0\]: the image is not"
    ):
        rendered(old)
    with pytest.raises(magnitude.RequestError, match="at most 512 images"):
        rendered({"role": "user", "content": [good] * 513})


def test_text_that_spells_a_placeholder_is_not_one(seer):
    request = seer.request([user("<|vision_start|><|image_pad|>", picture(64, 64))])
    assert len(request.inputs[0].positions) == 64


def test_a_backend_without_inputs_still_reads_text(monkeypatch):
    monkeypatch.setattr(CpuDevice, "capabilities", Capabilities())
    with closing(load_model(qwen().folder, OPTIONS, tune=False)) as model:
        assert model.vision is None and not model.inputs
