"""The ComfyUI nodes' disk cache, which needs no ComfyUI."""

import errno
import multiprocessing
import os
import resource
import tracemalloc
from pathlib import Path

import pytest
import torch
from node_package import node_module
from safetensors import safe_open
from safetensors.torch import load_file
from tensors import assert_same_state, quantized, random_weight

import loadquant

module, writer = node_module("cache"), node_module("safetensors_writer")

STATE = {"weight": random_weight(100, 50)}
SIZE_OF_TWO = 25_000


@pytest.fixture
def cache(tmp_path):
    return module.Cache(tmp_path / "cache", SIZE_OF_TWO)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source"
    path.write_bytes(bytes(range(256)) * 64)
    return path


@pytest.fixture
def settled(monkeypatch):
    """Every source counts as old enough for its hash to be remembered."""
    monkeypatch.setattr(module, "TIMESTAMP_TICK_NS", -(10**12))


@pytest.fixture
def reads(monkeypatch):
    paths, hash_file = [], module._hash_file
    monkeypatch.setattr(module, "_hash_file", lambda path: paths.append(path) or hash_file(path))
    return paths


def flip_byte_unnoticed(path, offset):
    """Keeps the size, the inode and the time of modification."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def store(cache, name):
    return cache.store(cache.key([], name), STATE, None)


def held(cache, names):
    return "".join(name for name in names if cache.lookup(cache.key([], name)))


def refuse(monkeypatch, owner, function, paths):
    """Fails `function` on `paths`, as Windows does for a mapped file."""
    real = getattr(owner, function)

    def guarded(*arguments, **keywords):
        if set(arguments) & set(paths):
            raise PermissionError(errno.EACCES, "in use")
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, function, guarded)


def test_written_file_holds_every_kind_of_tensor_aligned(tmp_path):
    weight = random_weight(32, 64)
    state = quantized(weight.clone(), "nvfp4") | {
        "odd": torch.arange(19, dtype=torch.uint8),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(1.5, dtype=torch.float64),
        "flags": torch.tensor([True, False]),
        "tied": weight,
        "transposed": weight.t(),
        "parameter": torch.nn.Parameter(torch.ones(3)),
    }
    path = tmp_path / "model.safetensors"
    writer.write_safetensors(tmp_path, [path.name], state | {"corner": weight[1:2, 3]}, {"config": "é"})
    assert_same_state(load_file(path), state | {"corner": weight[1, 3:4]})
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"config": "é"}
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    assert start % 8 == 0
    assert content[start : start + 8] == state["scalar"].numpy().tobytes()


def test_writing_copies_no_tensor(tmp_path):
    state = {"weight": torch.zeros(4 << 20)}
    tracemalloc.start()
    writer.write_safetensors(tmp_path, ["model"], state, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < state["weight"].nbytes / 8


def test_unstorable_dtype_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"phases.*complex128"):
        writer.write_safetensors(tmp_path, ["model"], {"phases": torch.zeros(1, dtype=torch.complex128)}, None)


def test_write_that_fails_midway_leaves_nothing(cache, source, caplog):
    before = source.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with caplog.at_level("CRITICAL"):  # The limit would also stop a log file from growing.
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            assert store(cache, "a") is None
            with pytest.raises(OSError) as failure:
                writer.write_safetensors(source.parent, ["model"], STATE, None)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert [path for path in source.parent.rglob("*") if path.is_file()] == [source]
    assert source.read_bytes() == before


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_write_takes_the_first_free_name(tmp_path, source, monkeypatch, has_hard_links):
    def unsupported(*_):
        raise OSError(errno.EPERM, "no hard links")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    before = source.read_bytes()
    (tmp_path / "link").symlink_to("nowhere")
    written = writer.write_safetensors(tmp_path, [source.name, "link", "free"], STATE, None)
    assert_same_state(load_file(written), STATE)
    assert sorted(os.listdir(tmp_path)) == ["free", "link", source.name]
    assert source.read_bytes() == before and (tmp_path / "link").is_symlink()
    assert written.stat().st_mode == source.stat().st_mode


def test_a_write_that_cannot_fit_is_refused_before_it_starts(tmp_path):
    with pytest.raises(OSError) as failure:
        writer.write_safetensors(tmp_path, ["model"], {"weight": torch.empty(1 << 58, device="meta")}, None)
    assert failure.value.errno == errno.ENOSPC and not os.listdir(tmp_path)


def test_a_write_removes_what_a_killed_one_has_left(tmp_path):
    old, fresh = (tmp_path / f"{digit * 32}.partial" for digit in "01")
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    assert {fresh, writer.write_safetensors(tmp_path, ["model"], STATE, None)} == set(tmp_path.iterdir())


def test_an_entry_that_is_the_input_is_not_evicted(cache):
    oldest, other = store(cache, "a"), store(cache, "b")
    assert cache.store(cache.key([oldest], None), STATE)
    assert oldest.exists() and not other.exists()


def test_key_covers_contents_settings_and_version(cache, source, settled, monkeypatch):
    first = cache.key([source], {"format": "fp8", "strength": 1.0})
    assert cache.key([source], {"strength": 1.0, "format": "fp8"}) == first
    keys = [first, cache.key([source], {"format": "fp8", "strength": 0.9})]
    flip_byte_unnoticed(source, 9000)
    keys.append(cache.key([source], {"format": "fp8", "strength": 1.0}))
    monkeypatch.setattr(loadquant, "__version__", "another")
    keys.append(cache.key([source], {"format": "fp8", "strength": 1.0}))
    assert len(set(keys)) == len(keys)


def test_unchanged_source_is_read_once(cache, source, settled, reads):
    assert cache.key([source], None) == module.Cache(cache.folder, 0).key([source], None)
    assert reads == [source]


def test_source_that_has_just_changed_is_read_again(cache, source, reads, monkeypatch):
    monkeypatch.setattr(module, "TIMESTAMP_TICK_NS", 10**12)
    assert cache.key([source], None) == cache.key([source], None)
    assert reads == [source, source]


def test_damaged_record_of_a_source_changes_no_key(cache, source, settled):
    key = cache.key([source], None)
    (note,) = (cache.folder / "sources").iterdir()
    flip_byte_unnoticed(note, 3)
    assert cache.key([source], None) == key


def test_hit_is_what_was_stored_in_this_format_version(cache, monkeypatch):
    assert held(cache, "a") == ""
    entry = store(cache, "a")
    assert cache.lookup(cache.key([], "a")) == entry
    assert_same_state(load_file(entry), STATE)
    monkeypatch.setattr(module, "FORMAT_VERSION", module.FORMAT_VERSION + 1)
    assert held(cache, "a") == ""


@pytest.mark.parametrize(
    ("damage", "offset"), [(os.truncate, 0), (os.truncate, 9000), *[(flip_byte_unnoticed, at) for at in (0, 20, -1)]]
)
def test_damaged_entry_is_a_miss_until_stored_again(cache, damage, offset):
    damage(store(cache, "a"), offset)
    assert held(cache, "a") == ""
    store(cache, "a")
    assert held(cache, "a") == "a"


def test_least_recently_used_is_evicted_and_other_files_stay(cache):
    store(cache, "a")
    stranger = cache.folder / "v1-5-pruned.safetensors"
    stranger.write_bytes(bytes(SIZE_OF_TWO))
    store(cache, "b")
    assert held(cache, "a") == "a"
    store(cache, "c")
    assert held(cache, "abc") == "ac"
    assert stranger.exists()


def test_entry_over_the_limit_evicts_nothing(cache, caplog):
    store(cache, "a")
    assert cache.store(cache.key([], "large"), {"weight": torch.zeros(SIZE_OF_TWO)}, None) is None
    assert held(cache, "a") == "a"
    assert str(SIZE_OF_TWO) in caplog.text


def test_unusable_folder_is_only_a_miss(source, settled):
    cache = module.Cache(source / "cache", SIZE_OF_TWO)
    key = cache.key([source], None)
    assert (cache.store(key, STATE, None), cache.lookup(key)) == (None, None)


def test_entries_in_use_are_passed_over(cache, monkeypatch):
    in_use = [store(cache, "a")]
    store(cache, "b")
    refuse(monkeypatch, Path, "unlink", in_use)
    refuse(monkeypatch, os, "replace", in_use)
    assert store(cache, "a") == in_use[0]
    in_use.append(store(cache, "c"))
    assert store(cache, "d") is None
    assert held(cache, "abcd") == "ac"


def test_only_abandoned_partial_files_are_removed(cache):
    cache.folder.mkdir()
    abandoned, growing = (cache.folder / f"{digit * 32}.partial" for digit in "01")
    abandoned.touch()
    growing.touch()
    os.utime(abandoned, (0, 0))
    store(cache, "a")
    assert list(cache.folder.glob("*.partial")) == [growing]


def churn(cache, names, expected, start):
    start.wait()
    hits = 0
    for name in names * 30:
        store(cache, name)
        try:
            entry = cache.lookup(cache.key([], name))
            assert entry is None or entry.read_bytes() == expected
            hits += entry is not None
        except FileNotFoundError:  # The other process evicted it after the lookup.
            assert entry is not None
    assert hits


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_two_processes_share_a_folder(cache):
    expected = store(cache, "a").read_bytes()
    context = multiprocessing.get_context("fork")
    start = context.Barrier(2)
    processes = [context.Process(target=churn, args=(cache, names, expected, start)) for names in ("abc", "acb")]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert [path.read_bytes() for path in cache.folder.iterdir()] in ([expected], [expected, expected])
