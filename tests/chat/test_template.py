import gc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import jinja2
import psutil
import pytest

from magnitude.chat.template import sandbox
from magnitude.chat.template.sandbox import ChatTemplate
from magnitude.errors import CheckpointError, RequestError


def test_templates_get_what_transformers_gives_them():
    source = (
        "{% for x in xs %}\n"
        "  {% if x == 2 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}\n"
        "  {% generation %}{{ x }}{% endgeneration %}\n"
        "{% endfor %}\n"
        "{{ dict(b='<é>', a=none) | tojson }} {{ [1] | tojson(indent=1) }} {{ strftime_now('%Y') }}"
    )
    expected = f'13{{"b": "<é>", "a": null}} [\n 1\n] {datetime.now().year}'
    assert ChatTemplate(source).render(xs=[1, 2, 3, 4, 5]) == expected


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.done %}{{ x.n }}{% set ns.done = x.done %}{% endif %}",
        "{% if ns.done %}{% else %}{{ x.n }}{% set ns.done = x.done %}{% endif %}",
        "{% if not ns.done %}{% set ns.done = x.done %}{% else %}{{ x.n }}{% endif %}",
        "{% if x.n != 2 and loop.index0 < end %}{% set ns.done = loop.index0 %}{% endif %}",
        "{% if not ns.done and loop.index0 < end %}{% set ns.done = loop.index0 %}{% endif %}",
        "{% if not x.done %}{{ x.n }}{% endif %}",
        "{% if loop.first %}{% else %}{{ x.n }}{% endif %}",
        "{{ x.items is callable }}{{ x.missing }}{{ ns.missing }}{{ loop.index0 }}",
    ],
)
def test_shortcuts_change_nothing_that_jinja_writes(body):
    source = f"{{% set ns = namespace(done=false) %}}{{% for x in xs %}}{body}{{% endfor %}}"
    source += "{{ ns.done }}"
    xs = [{"n": n, "done": n == 1, "items": 0} for n in range(4)]
    ours, theirs = ChatTemplate(source), jinja2.Template(source)
    for end in (-1, 0, 3, 9):
        assert ours.render(xs=xs, end=end) == theirs.render(xs=xs, end=end)


def test_a_loop_ends_once_a_flag_makes_it_idle():
    source = (
        "{% set ns = namespace(done=true) %}{% for a in range(99999) %}"
        "{% for b in range(99999) %}{% if not ns.done %}x{% endif %}{% endfor %}{% endfor %}."
    )
    assert ChatTemplate(source).render() == "."


def test_a_template_can_refuse_a_conversation():
    with pytest.raises(RequestError, match="roles must alternate") as raised:
        ChatTemplate("{{ raise_exception('roles must\nalternate') }}").render()
    assert raised.value.param == "messages"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ missing.field }}", "UndefinedError"),
        ("{% include 'other' %}", "no loader"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.sys }}", "SecurityError"),
        ("{{ dict.update({}, a=1) }}", "UndefinedError"),
        ("{{ namespace().__class__.__mro__ }}", "SecurityError"),
        ("{{ namespace(__html__=1) }}", "SecurityError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'x' * 5000000 }}", "far more text"),
        ("{{ '\\ud800' }}", "UnicodeEncodeError"),
    ],
)
def test_a_broken_or_unsafe_template_gives_one_clear_error(source, reason):
    with pytest.raises(CheckpointError, match=f"chat template failed: .*{reason}"):
        ChatTemplate(source).render()


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ n ** (n ** n) }}",
    ],
)
def test_an_endless_template_is_stopped_and_the_next_request_is_served(runaway, monkeypatch):
    chat = ChatTemplate(f"{{% if n %}}{runaway}{{% endif %}}fine")
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="ran for more than"):
        patch.setattr(sandbox, "MAX_SECONDS", 0.4)
        chat.render(n=9)
    assert chat.render(n=0) == "fine"


def test_a_greedy_template_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_MEMORY", 60_000_000)
    source = (
        "{% set ns = namespace(kept=[]) %}{% for i in range(400) %}"
        "{% set ns.kept = ns.kept + ['x' * (1000000 + i)] %}{% endfor %}"
    )
    with pytest.raises(CheckpointError, match="more than 60 MB of memory"):
        ChatTemplate(source).render()


def test_threads_get_their_own_answers():
    chat = ChatTemplate("{{ n }}")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: int(chat.render(n=n)), range(40))) == list(range(40))


def test_the_renderer_ends_with_its_template():
    before = set(psutil.Process().children())
    chat = ChatTemplate("x")
    chat.render()
    (renderer,) = set(psutil.Process().children()) - before
    del chat
    gc.collect()
    assert not renderer.is_running()
