import json

import pytest
from attrs import fields
from hypothesis import given
from hypothesis import strategies as st

from magnitude.catalog.entry import CatalogEntry, Variant
from magnitude.catalog.file import MAX_BYTES, catalog_text, read_catalog
from magnitude.catalog.lookup import BUILT_IN
from magnitude.catalog.shape import Shape
from tests.catalog.samples import CATALOG
from tests.support.resources import ROOT

EVERY_KEY = """\
version: 1
models:
  1.10:
    name: no
    original: owner/original
    license: mit
    context: 262_144
    checked: 2026-12-25
    note: >
      Two
      lines
    sampling: &usual {temperature: 1, top_p: .95, top_k: 0, min_p: 0, repetition_penalty: 1.1}
    scores:
    - {benchmark: B, value: 3, estimated: yes, source: S}
    variants:
      4: {repo: owner/name, file: a.gguf, bytes: 9, weight_bytes: 8, step_bytes: 7}
    shape: &shape
      vocabulary: 9
      parameters: 1
      step_parameters: 2
      expert_parameters: 1
      step_expert_parameters: 1
      kernels: 7
      token_multiplies: 3
      output_multiplies: 4
      token_workspace: 5
      output_workspace: 6
      caches:
      - {count: 2, heads: 1, key_dim: 8, value_dim: 0, every: 4, latent: true, sensitive: true}
      - {heads: 1, key_dim: 8, value_dim: 8, window: 16}
      recurrences: [{count: 3, size: 5, owner: drafter}]
      attention: [{count: 2, keys: 8, values: 8, multiplies: 9, every: 4, limit: 3}]
    head: *shape
    drafter: {repo: owner/drafter, file: d.gguf, bytes: 3, weight_bytes: 2, shape: *shape}
  other:
    sampling: *usual
    license:
    variants: {bf16: {repo: owner/other}}
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / "catalog.yaml"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_catalog(path)

    return read


def test_version_1_stays_readable(read):
    """Users keep such files: never change EVERY_KEY to make this pass."""
    file = read(EVERY_KEY)
    assert not file.mistakes
    entry = file.entries["1.10"]
    assert (entry.name, entry.context, entry.note) == ("no", 262144, "Two lines")
    assert entry.variants["4"].step_bytes == 7 and entry.scores[0].estimated
    assert entry.drafter.shape == entry.head == entry.shape
    assert [entry.shape.attention[0].entries(depth) for depth in (0, 9, 99)] == [0, 2, 3]
    assert file.entries["other"].sampling == entry.sampling
    assert read(catalog_text(file.entries)).entries == file.entries


def test_a_name_may_hold_joined_emoji(read):
    assert read(CATALOG.replace("Tiny", "👩\u200d🔧")).entries["tiny"].name == "👩\u200d🔧"


def test_the_manual_has_a_sound_example_and_every_id(read):
    manual = (ROOT / "docs/catalog.md").read_text("utf-8")
    assert read(manual.partition("```yaml\n")[2].partition("```")[0]).entries["my-coder"]
    assert [id for id in read_catalog(BUILT_IN).entries if f"`{id}`" not in manual] == []


def test_the_manual_has_every_key():
    manual = (ROOT / "docs/catalog.md").read_text("utf-8")
    keys = [field.name for kind in (CatalogEntry, Variant, Shape) for field in fields(kind)]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(read, encoding):
    assert read(CATALOG.replace("\n", "\r\n").encode(encoding)).entries == read(CATALOG).entries


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("version: 1", "version: 2", 1, "upgrade Magnitude"),
        ("version: 1", "", 1, "starts with `version: 1`"),
        ("name: Tiny", "licence: mit", 4, "did you mean license?"),
        ("name: Tiny", "context: 128k", 4, "whole number such as 262144, not '128k'"),
        ("name: Tiny", "context: 0", 4, "at least 1"),
        ("name: Tiny", "checked: 01/02/2026", 4, "a date such as"),
        ("name: Tiny", "name: [a]", 4, "must be printable text"),
        ("name: Tiny", 'name: "a\\e[2J"', 4, "must be printable text"),
        ("name: Tiny", "name: \x01", 4, "control character"),
        ("name: Tiny", "scores: [{value: 3}]", 4, "lacks benchmark, source"),
        ("    name", "\tname", 4, "not tabs"),
        ("version: 1", "version:\xa01", 2, "non-breaking space"),
        ("version: 1", "```yaml\nversion: 1", 1, "Markdown fence"),
        ("0.25", "nan", 5, "a number such as"),
        ("0.25", "-1", 5, "from 0 to 100"),
        ("  tiny:", "  Tiny Model:", 3, "an id is"),
        ("f16:", "q8:", 10, "already on line 7"),
        ("f16:", "F16:", 6, "lower-case"),
        ("tiny-Q8_0", "../tiny-Q8_0", 9, "within the repository"),
        ("owner/drafter", "https://example.org/a/b", 14, "owner/name"),
        ("repo: owner/drafter", "bytes: 3", 13, "lacks repo"),
    ],
)
def test_a_mistake_has_its_line_and_cause(read, old, new, line, cause):
    file = read(CATALOG.replace(old, new))
    (found,) = file.mistakes
    assert found.line == line and cause in found.cause
    assert not any(file.entries.values())


def test_all_mistakes_are_found_and_cost_only_their_entries(read, command):
    broken = CATALOG.replace("0.25", "hot").replace("name: Tiny", "nmae: Tiny")
    path = read(broken + "  sound:\n    variants: {a: {repo: a/b}}\n").path
    status, output, _ = command("catalog", "check", path)
    assert status == 1
    assert output.splitlines() == [
        f"{path}:4: tiny > nmae: unknown key; did you mean name?",
        f"{path}:5: tiny > sampling > temperature: must be a number such as 0.95, not 'hot'",
    ]
    (report,) = json.loads(command("catalog", "check", path, "--json")[1])
    assert report["models"] == ["sound"]
    assert [mistake["line"] for mistake in report["mistakes"]] == [4, 5]


def test_check_takes_every_catalog_in_use(home, command):
    (home / "mine.YML").write_text(CATALOG)
    status, output, _ = command("catalog", "check")
    assert status == 0 and output.startswith(str(BUILT_IN))
    assert output.endswith("mine.YML: 1 model, no mistakes\n")
    assert "cannot be read" in command("catalog", "check", home / "absent.yaml")[1]
    assert "is not a file" in command("catalog", "check", home)[1]


def test_limits(read):
    caches = ", ".join(["*c"] * 1000)
    repeated = "".join(f"  m{number}: *m\n" for number in range(1000))
    aliases = f"version: 1\nc: &c {{a: 1}}\nmodels:\n  m: &m {{shape: {{caches: [{caches}]}}}}\n"
    for content, cause in [
        ("- " * 100_000, "nested more than"),
        ("#" * (MAX_BYTES + 1), "larger than"),
        (aliases.replace("a: 1", "heads: 1, key_dim: 1, value_dim: 1") + repeated, "200,000"),
        (CATALOG.replace("Tiny", "Tïny").encode("cp1252"), "save it as UTF-8"),
    ]:
        (found,) = read(content).mistakes
        assert cause in found.cause


@given(
    st.integers(0, len(EVERY_KEY)),
    st.integers(0, 30),
    st.text("[]{}:,-&*!?#|~\"'\n a1", max_size=5),
)
def test_any_edit_gives_entries_or_mistakes(read, at, dropped, inserted):
    text = EVERY_KEY[:at] + inserted + EVERY_KEY[at + dropped :]
    file = read(text)
    assert all(file.entries.values()) or file.mistakes
    assert all(1 <= mistake.line <= text.count("\n") + 2 for mistake in file.mistakes)
