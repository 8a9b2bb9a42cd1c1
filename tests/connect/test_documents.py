import json
import tomllib
from copy import deepcopy

import pytest
import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from magnitude.connect.documents import ABSENT, parse
from magnitude.errors import MagnitudeError

NAMES = st.sampled_from(["a", "b", "c", "x.y", "no", "é /"])
TEXTS = st.sampled_from(["", "v", "http://h//x", "/* c */", 'a"b\\', "# c", "[t]\nk", ",]", "é😀"])
SCALARS = TEXTS | st.integers(-5, 5) | st.booleans()
VALUES = st.recursive(
    SCALARS | st.lists(SCALARS, max_size=2), lambda v: st.dictionaries(NAMES, v, max_size=3)
)
WRITERS = {
    ".json": [json.dumps, lambda data: json.dumps(data, indent="\t", ensure_ascii=False)],
    ".toml": [tomlkit.dumps],
    ".yaml": [
        yaml.safe_dump,
        lambda data: yaml.safe_dump(data, indent=4, default_flow_style=None, width=20),
    ],
}
READERS = {".json": json.loads, ".toml": tomllib.loads, ".yaml": yaml.safe_load}


def without_empty_tables(value):
    if not isinstance(value, dict):
        return value
    entries = {name: without_empty_tables(entry) for name, entry in value.items()}
    return {name: entry for name, entry in entries.items() if entry != {}}


@pytest.mark.parametrize(("suffix", "write"), [(s, w) for s in WRITERS for w in WRITERS[s]])
@settings(max_examples=100)
@given(
    data=st.dictionaries(NAMES, VALUES),
    edits=st.lists(st.tuples(st.lists(NAMES, min_size=1, max_size=3), SCALARS | st.none())),
)
def test_edits_do_to_the_text_what_they_do_to_a_dictionary(suffix, write, data, edits):
    expected = json.loads(json.dumps(data))
    document = parse(f"file{suffix}", write(deepcopy(expected)))
    for key, value in edits:
        document.set(tuple(key), ABSENT if value is None else value)
        table = expected
        for name in key[:-1]:
            if not isinstance(table.get(name), dict) and value is not None:
                table[name] = {}
            table = table[name] if isinstance(table.get(name), dict) else {}
        table[key[-1]] = value
        if value is None:
            del table[key[-1]]
        found = READERS[suffix](document.text) or {}
        assert without_empty_tables(found) == without_empty_tables(expected)


@pytest.mark.parametrize(
    ("suffix", "before", "after"),
    [
        (
            ".json",
            '// top\n{\n\t"m": 1, /* why */\n\t"z": "//" // last\n}\n',
            '// top\n{\n\t"m": 2, /* why */\n\t"z": "//", // last\n\t"n": 3,\n'
            '\t"p": {\n\t\t"q": {\n\t\t\t"r": 4\n\t\t}\n\t}\n}\n',
        ),
        (
            ".json",
            '{\n  "m": 1,\n  "p": {"o": [1,]},\n}',
            '{\n  "m": 2,\n  "p": {"o": [1,], "q": {"r": 4}},\n  "n": 3,\n}',
        ),
        (
            ".toml",
            "m = 1 # why\n\n# about t\n[t]\nk = '''\n[p.q]\n'''\n",
            "m = 2 # why\nn = 3\n\n# about t\n[t]\nk = '''\n[p.q]\n'''\n\n[p.q]\nr = 4\n",
        ),
        (
            ".toml",
            "m = 1\n[p.o]\nk = 1\n[t]\n[p.u]\n",
            "m = 2\nn = 3\n[p.o]\nk = 1\n[t]\n[p.u]\n\n[p.q]\nr = 4\n",
        ),
        (
            ".yaml",
            "---\nm: 1 # why\np:\n    o:\n    - |\n      text\n\n# about z\nz: 'on'\n# end\n",
            "---\nm: 2 # why\np:\n    o:\n    - |\n      text\n    q:\n      r: 4\n\n"
            "# about z\nz: 'on'\nn: 3\n# end\n",
        ),
        (".yaml", "m: 1\np: {o: 1} # c\n", "m: 2\np: {o: 1, q: {r: 4}} # c\nn: 3\n"),
        (
            ".yaml",
            "m: 1\nl: &l [1]\nk:\n- *l\n",
            "m: 2\nl: &l [1]\nk:\n- *l\nn: 3\np:\n  q:\n    r: 4\n",
        ),
    ],
)
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_only_the_lines_of_a_setting_change(suffix, before, after, bom, newline):
    before, after = (bom + text.replace("\n", newline) for text in (before, after))
    document = parse(f"file{suffix}", before)
    had_table = document.get(("p",)) is not ABSENT
    for key, value in {("m",): 2, ("n",): 3, ("p", "q"): {"r": 4}}.items():
        document.set(key, value)
    assert document.text == after
    for key, value in {("m",): 1, ("n",): ABSENT, ("p", "q")[: 1 + had_table]: ABSENT}.items():
        document.set(key, value)
    assert document.text == before


@pytest.mark.parametrize(
    ("suffix", "before", "after"),
    [
        (".toml", "[p]\nq = 1\n\n# about t\n[t]\n", "\n# about t\n[t]\n"),
        (".yaml", "p:\n  q: 1\n\n# about t\nt: 1\n", "\n# about t\nt: 1\n"),
        (".json", '{\n "p": 1,\n // about t\n "t": 1\n}', '{\n // about t\n "t": 1\n}'),
        (".json", '{\n "t": 1, // c\n // d\n "p": 1}', '{\n "t": 1 // c\n // d\n }'),
    ],
)
def test_a_comment_beside_a_removed_setting_stays(suffix, before, after):
    document = parse(f"file{suffix}", before)
    document.set(("p",), ABSENT)
    assert document.text == after


@pytest.mark.parametrize("text", ["model: &m {}\nfallback: *m", "base: &m {}\nmodel: *m"])
def test_an_edit_that_an_alias_would_spread_is_refused(text):
    document = parse("file.yaml", text)
    with pytest.raises(MagnitudeError, match=r"cannot change model\.default in file\.yaml"):
        document.set(("model", "default"), "b")


ALIAS_BOMB = "k0: &k0 {a: 1}\n" + "".join(
    f"k{i + 1}: &k{i + 1} {{<<: [*k{i}, *k{i}, *k{i}]}}\n" for i in range(40)
)


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".json", '// c\n{"a": 1\n"b": 2}', "not valid JSON: .* line 3"),
        (".json", '{"a": 1} /* open', "not valid JSON"),
        (".json", '{"a": [,]}', "not valid JSON"),
        (".json", '"\\' * 200_000, "not valid JSON"),
        (".json", "[]", "table of named settings"),
        (".json", "[" * 100_000, "nested too deeply"),
        (".toml", "a = 1\na = 2\n", "not valid TOML: .*line 2"),
        (".yaml", "a:\n\tb: 1", "not valid YAML: .*line 2"),
        (".yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        (".yaml", "a: &a [*a]", "aliases expand"),
        (".yaml", ALIAS_BOMB, "aliases expand"),
    ],
    ids=lambda value: value[:16],
)
def test_a_broken_file_is_named_with_its_fault(suffix, text, message):
    with pytest.raises(MagnitudeError, match=rf"file\{suffix} .*{message}"):
        parse(f"file{suffix}", text)
