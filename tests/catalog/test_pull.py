"""`pull` and `remove`. The hub's own client stands for the other programs that share its cache."""

import hashlib
import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from magnitude.catalog.downloads import pull, remove
from magnitude.catalog.resolve import open_checkpoint
from magnitude.checkpoint.hub import ranges, retries
from magnitude.checkpoint.hub.cache import blob_of, cache_root, repo_folder
from magnitude.checkpoint.hub.transfer import is_intact
from magnitude.errors import CheckpointError
from magnitude.loader.tuning import kernels
from magnitude.utils.log import watching
from tests.catalog.samples import CATALOG, DRAFTER
from tests.checkpoint.mock_hub import REPO
from tests.support.resources import require_links

Q8 = "tiny-Q8_0.gguf"

TRIES = 1 + len(retries.PAUSES)


def theirs(name, **options):
    return Path(hf_hub_download(REPO, name, cache_dir=cache_root(), **options))


def left():
    return sorted(path.name for path in cache_root().glob("models--*"))


def damage(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")


def is_whole(checkpoint, hub):
    return checkpoint.files[0].read_bytes() == (hub.folder / Q8).read_bytes()


def test_all_works_offline_after_a_pull(listed, command, monkeypatch):
    status, output, errors = command("pull", "tiny", "--backend", "reference")
    assert status == 0 and "magnitude serve tiny" in output
    assert sorted(listed.downloads) == ["config.json", "model.safetensors", Q8]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    status, _, errors = command("pull", "tiny", "--backend", "reference")
    assert status == 0 and "Loaded tiny" in errors and "draft small-model" in errors
    assert "OFFLINE" not in errors


def test_the_hubs_client_takes_the_files_for_its_own(listed):
    assert pull("tiny").files == (theirs(Q8, local_files_only=True),)
    scanned = scan_cache_dir(cache_root())
    assert not scanned.warnings and {repo.repo_id for repo in scanned.repos} == {REPO, DRAFTER}
    remove("tiny:q8")
    assert not left()


def test_a_model_that_cannot_load_stays_downloaded(listed, command):
    status, _, errors = command("pull", "tiny", "--backend", "reference", "--memory", "1kB")
    assert status == 1 and "is downloaded, but does not load: not enough memory" in errors
    assert command("pull", "tiny", "--no-tune", "--memory", "1kB")[0] == 0
    assert listed.downloads.count(Q8) == 1


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_resumes_within_a_file(listed, honours_ranges):
    listed.honours_ranges = honours_ranges
    listed.cuts[Q8] = [1000, 70_000, *[70_000] * TRIES]
    with pytest.raises(CheckpointError, match="Check the connection"):
        pull("tiny")
    assert is_whole(pull("tiny"), listed)
    if honours_ranges:
        assert [start for _, start, _ in listed.ranges] == [1000, *[70_000] * (TRIES + 1)]


def test_a_reconnection_that_brings_nothing_is_made_again(listed):
    listed.cuts[Q8] = [1000, 1000]
    assert is_whole(pull("tiny", "none"), listed)


def test_a_reconnection_that_finds_the_hub_busy_is_made_again(listed):
    listed.cuts[Q8] = [1000]
    listed.mishaps[3] = (503, {})  # after the listing, the file's size, and its first answer
    assert is_whole(pull("tiny", "none"), listed)
    assert not listed.mishaps and [start for _, start, _ in listed.ranges] == [1000]


@pytest.fixture
def pieces(listed, monkeypatch):
    """Where the pieces of a file start, which are more than the connections."""
    monkeypatch.setattr(ranges, "PIECE_BYTES", 10_000)
    starts = list(range(0, (listed.folder / Q8).stat().st_size, 10_000))
    assert len(starts) > ranges.CONNECTIONS
    return starts


def asked(hub):
    """Without the one byte that shows whether the hub honours ranges."""
    return sorted(start for _, start, stop in hub.ranges if stop > 1)


def test_a_large_file_comes_on_several_connections_and_only_so_far_ahead(listed, pieces):
    """The first piece is sent only once all others that may be under way have arrived."""
    arrived, at_that_time = threading.Event(), []

    def watch(description, done, total):
        if description == f"Downloading {Q8}" and done >= pieces[ranges.CONNECTIONS - 1]:
            arrived.set()

    def hold_the_first(name, start):
        if start == 0 and asked(listed):
            at_that_time.append((arrived.wait(60), asked(listed)))

    listed.before_range = hold_the_first
    with watching(watch):
        assert is_whole(pull("tiny", "none"), listed)
    assert at_that_time == [(True, pieces[: ranges.CONNECTIONS])] and asked(listed) == pieces


def test_a_piece_that_keeps_failing_leaves_all_before_it(listed, pieces):
    def hang_up(name, start):
        if start == pieces[3]:
            raise ConnectionError

    listed.before_range = hang_up
    with pytest.raises(CheckpointError, match="Check the connection"):
        pull("tiny", "none")
    assert unfinished().read_bytes() == (listed.folder / Q8).read_bytes()[: pieces[3]]
    listed.before_range = lambda name, start: None
    assert is_whole(pull("tiny", "none"), listed) and asked(listed).count(0) == 1


def test_a_watcher_stops_a_download_whose_connections_hang(listed, pieces):
    ended = threading.Event()

    def stop_once_all_hang(description, done, total):
        if len(asked(listed)) == ranges.CONNECTIONS:
            raise KeyboardInterrupt

    listed.before_range = lambda name, start: asked(listed) and ended.wait(600)
    try:
        with watching(stop_once_all_hang), pytest.raises(KeyboardInterrupt):
            pull("tiny", "none")
    finally:
        ended.set()
    assert is_whole(pull("tiny", "none"), listed)


def test_a_mirror_without_ranges_sends_a_large_file_once(listed, pieces):
    listed.honours_ranges = False
    assert is_whole(pull("tiny", "none"), listed)
    assert listed.downloads == [Q8] * 2  # The first answer only shows that, and is dropped.


def unfinished():
    (partial,) = (repo_folder(REPO) / "magnitude/partial-v1" / Q8).iterdir()
    return partial


def interrupt(hub):
    hub.cuts[Q8] = [1000] * (1 + TRIES)
    with pytest.raises(CheckpointError):
        pull("tiny", "none")
    return unfinished()


def test_a_damaged_start_is_fetched_again(listed):
    damage(interrupt(listed))
    assert is_whole(pull("tiny"), listed)


def test_an_unfinished_download_can_be_removed(listed):
    interrupt(listed)
    assert remove("tiny").freed_bytes == 1000 and not left()


def test_a_file_that_arrives_damaged_is_not_kept(listed):
    listed.damaged.add(Q8)
    with pytest.raises(CheckpointError, match="arrived damaged"):
        open_checkpoint("tiny")
    listed.damaged.clear()
    assert is_whole(open_checkpoint("tiny"), listed)


def test_a_small_file_is_checked_by_gits_hash(tmp_path):
    (path := tmp_path / "small").write_bytes(b"hello\n")
    by_git = "ce013625030ba8dba906f756967f9e9ca394464a"
    assert is_intact(path, by_git) and not is_intact(path, "0" * 40)


def refuse_links(*arguments):
    raise PermissionError


@pytest.mark.parametrize("links", [True, False])
def test_pull_repairs_its_own_files(listed, monkeypatch, links):
    if not links:
        monkeypatch.setattr(Path, "symlink_to", refuse_links)
    path = pull("tiny").files[0]
    status = path.stat()
    damage(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as a failing disk would
    assert is_whole(pull("tiny"), listed)
    remove("tiny")
    assert not left()


def test_pull_only_reports_another_programs_damaged_file(listed):
    require_links()
    damage(path := theirs(Q8))
    with pytest.raises(CheckpointError, match="does not match the hub's checksum"):
        pull("tiny")
    assert path.exists()


def test_space_is_checked_for_model_and_drafter_before_any_weights(listed, monkeypatch):
    free = SimpleNamespace(free=(listed.folder / Q8).stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: free)
    with pytest.raises(CheckpointError, match="not enough disk space for tiny and its drafter"):
        pull("tiny")
    with pytest.raises(CheckpointError, match="not enough disk space"):
        open_checkpoint("tiny:f16")
    assert listed.downloads == ["config.json"]
    assert is_whole(pull("tiny", "none"), listed)


def test_a_gated_drafter_is_skipped_and_a_gated_model_explained(listed, command):
    listed.refusals["model.safetensors"] = (403, "GatedRepo")
    status, _, errors = command("pull", "tiny", "--backend", "reference")
    assert status == 0 and errors.count(f"{DRAFTER} is gated") == 1
    status, _, errors = command("pull", DRAFTER)
    assert status == 1 and "accept its terms" in errors


@pytest.mark.parametrize("name", ["pull", "remove"])
def test_names_that_are_refused(listed, command, name):
    assert "Did you mean tiny?" in command(name, "tinyy")[2]
    assert command(name, listed.folder)[0] == command(name, "owner/absent")[0] == 1
    assert (listed.folder / Q8).exists()


def test_the_drafter_goes_with_the_last_model_that_uses_it(listed, home, command):
    require_links()
    other = CATALOG.replace("  tiny:", "  other:").replace("q8:", "unused:")
    (home / "other.yaml").write_text(other.replace(Q8, "x.gguf").replace("F16/", "x/"))
    shutil.copy(listed.folder / Q8, listed.folder / "x.gguf")
    for name in ("tiny:q8", "tiny:f16", "other"):
        pull(name)
    removal = json.loads(command("remove", "tiny:q8", "--json")[1])
    assert removal == {"freed_bytes": 0, "removed": [f"{REPO}/{Q8}"], "kept": []}
    assert len(remove("tiny").removed) == 2
    assert is_whole(open_checkpoint("other"), listed) and len(left()) == 2
    assert f"Removed {DRAFTER}/model.safetensors" in command("remove", "other")[1]
    assert not left()


def test_what_serve_and_run_download_can_be_removed_without_magnitudes_folder(listed, home):
    open_checkpoint(f"{REPO}:q8_0")
    shutil.rmtree(home.parent)
    with pytest.raises(CheckpointError, match=f"Name one: {Q8}"):
        remove(f"{REPO}:f16")
    assert remove(f"{REPO}:q8_0").freed_bytes == (listed.folder / Q8).stat().st_size
    assert not left()


def test_another_programs_files_are_used_and_kept(listed, command):
    require_links()
    path = theirs(Q8)
    pull("tiny:q8"), pull("tiny:f16")
    assert listed.downloads.count(Q8) == 1
    assert f"Kept {REPO}/{Q8}" in command("remove", "tiny")[1]
    assert theirs(Q8, local_files_only=True) == path
    assert [blob.name for blob in (repo_folder(REPO) / "blobs").iterdir()] == [path.resolve().name]
    assert not scan_cache_dir(cache_root()).warnings


def test_a_file_that_another_program_fetched_again_is_no_longer_ours(listed):
    pull("tiny", "none")
    path = theirs(Q8, force_download=True)
    assert remove(REPO).kept == [f"{REPO}/{Q8}"] and path.exists()


def test_a_file_that_another_program_links_to_stays(listed):
    pull("tiny", "none")
    listed.commit = "1" * 40
    path = theirs(Q8)
    assert remove("tiny").kept == [f"{REPO}/{Q8}"]
    assert path.read_bytes() == (listed.folder / Q8).read_bytes()


def share(path):
    """What the client does with a file that came by Xet: its blob becomes a link into a store."""
    blob, size = blob_of(path), path.stat().st_size
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="ab" * 32, cache_dir=cache_root(), expected_size=size
    )
    return blob.resolve()


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_blob_that_repositories_share_is_used_and_kept(listed, ours_first):
    require_links()
    if ours_first:
        pull("tiny", "none")
    stored = share(path := theirs(Q8, force_download=True))
    listed.downloads.clear()
    assert is_whole(pull("tiny", "none"), listed) and not listed.downloads
    removal = remove("tiny")
    assert (removal.kept, removal.freed_bytes) == ([f"{REPO}/{Q8}"], 0)
    assert path.resolve() == stored and not scan_cache_dir(cache_root()).warnings


def test_a_shared_blob_that_is_gone_is_fetched_again_and_is_then_ours(listed):
    require_links()
    share(theirs(Q8)).unlink()
    assert is_whole(pull("tiny", "none"), listed)
    assert remove("tiny").freed_bytes == (listed.folder / Q8).stat().st_size


def test_a_file_that_is_in_use_can_be_removed_later(listed, monkeypatch):
    weights, unlink = pull("tiny", "none").files[0].resolve(), Path.unlink

    def refuse_as_windows_does(path, **options):
        if path == weights:
            raise PermissionError
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(Path, "unlink", refuse_as_windows_does)
        remove("tiny")
    assert remove("tiny").freed_bytes == (listed.folder / Q8).stat().st_size and not left()


def test_a_damaged_receipt_claims_nothing(listed):
    require_links()
    path = pull("tiny", "none").files[0]
    for receipt in (repo_folder(REPO) / "magnitude/fetched-v1/blobs").iterdir():
        receipt.write_bytes(b"\xff")
    assert remove("tiny").freed_bytes == 0 and path.exists()


def test_a_new_revision_hides_nothing_that_was_downloaded(listed, monkeypatch):
    listed.touch("README.md")
    readme = theirs("README.md")
    for commit, name in (("1", "tiny:q8"), ("2", "tiny:f16")):
        listed.commit = commit * 40
        pull(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [len(open_checkpoint(name).files) for name in ("tiny:q8", "tiny:f16")] == [1, 2]
    remove(REPO)
    assert theirs("README.md", local_files_only=True) == readme


def test_without_symbolic_links(listed, monkeypatch):
    monkeypatch.setattr(Path, "symlink_to", refuse_links)
    assert is_whole(pull("tiny"), listed)
    assert remove("tiny").freed_bytes > (listed.folder / Q8).stat().st_size and not left()


def test_a_download_that_its_watcher_stops_resumes(listed):
    def stop_half_way(description, done, total):
        if description == f"Downloading {Q8}" and done:
            raise KeyboardInterrupt

    listed.cuts[Q8] = [1000]
    with watching(stop_half_way), pytest.raises(KeyboardInterrupt):
        pull("tiny", "none")
    assert is_whole(pull("tiny", "none"), listed)
    assert [start for _, start, _ in listed.ranges] == [1000]


def test_waiting_for_another_download_is_explained_and_can_be_stopped(listed, caplog):
    def stop_once_told(description, done, total):
        if "Waiting for another program" in caplog.text:
            raise KeyboardInterrupt

    tag = hashlib.sha256((listed.folder / Q8).read_bytes()).hexdigest()
    lock = FileLock(cache_root() / ".locks" / repo_folder(REPO).name / f"{tag}.lock")
    with lock, watching(stop_once_told), pytest.raises(KeyboardInterrupt):
        pull("tiny", "none")
    assert is_whole(pull("tiny", "none"), listed)


def test_a_cached_file_that_only_resembles_the_quant_is_named(listed, caplog):
    shutil.copy(listed.folder / Q8, listed.folder / "tiny-UD-Q8_0.gguf")
    pull(f"{REPO}:ud-q8_0"), pull("tiny:f16", "none")
    assert "Using" not in caplog.text
    pull(f"{REPO}:q8_0")
    assert "Using tiny-UD-Q8_0.gguf for q8_0" in caplog.text
    assert pull(f"{REPO}:{Q8}").files[0].name == Q8


@pytest.mark.full
def test_after_a_pull_nothing_is_left_to_tune(listed, command, monkeypatch, magnitude_home):
    monkeypatch.setenv("MAGNITUDE_HOME", str(magnitude_home))  # which has compiled kernels
    monkeypatch.setenv("MAGNITUDE_TUNE_SECONDS", "0.2")
    options = f"{REPO}:q8_0", "--backend", "cpu", "--threads", "3"
    monkeypatch.setattr(kernels, "_path", lambda key: listed.folder.parent / key)
    assert "Tuned " in command("pull", *options)[2]
    status, _, errors = command("bench", *options, "--prompt", "4", "--generate", "0")
    assert status == 0 and "Tun" not in errors and "Compiling" not in errors
