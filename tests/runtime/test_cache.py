import errno
import lzma
import multiprocessing
import os
import random
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import msgpack
import pytest

from tests.runtime.sources import source
from tilewright.core.errors import TargetError
from tilewright.runtime import cache, clang, memos
from tilewright.runtime.toolchains import MissingCompiler, compile_sources


def build(factor=2):
    return compile_sources([source("gfx950", factor)], "gfx950")[0]


def entry_of(factor=2):
    return cache.locate(source("gfx950", factor), "gfx950", clang.options("gfx950"))


def test_a_second_build_compiles_nothing(cache_folder, monkeypatch):
    first = build()
    monkeypatch.delattr(clang, "compile_sources")
    assert build() == first


def test_the_cache_is_private_and_holds_one_file_a_build(cache_folder):
    build()
    assert sorted(cache_folder.rglob("*")) == [cache_folder / "gfx950", entry_of()]
    assert not any(path.stat().st_mode & 0o077 for path in (cache_folder, *cache_folder.rglob("*")))


def test_the_default_is_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEWRIGHT_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "tilewright"


def test_a_key_is_the_source_the_target_and_the_options_alone():
    variants = [("a", "gfx950", ["-O3"]), ("b", "gfx950", ["-O3"]), ("a", "sm_90a", ["-O3"]), ("a", "gfx950", ["-O2"])]
    names = [cache.locate(*variant).name for variant in variants]
    assert len(set(names)) == 4
    assert names[0] == "b816212728e8eace848554e3e4d94610dccf2f4a.xz"  # on every host


def test_a_moved_cache_serves_a_machine_with_no_compiler(cache_folder, tmp_path, monkeypatch, remove_compilers):
    built = build()
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(shutil.move(cache_folder, tmp_path / "elsewhere")))
    remove_compilers()
    stamps = [path.stat().st_mtime_ns for path in (entry_of(), entry_of().parent)]
    assert build() == built
    assert [path.stat().st_mtime_ns for path in (entry_of(), entry_of().parent)] == stamps  # so it may be read-only
    with pytest.raises(MissingCompiler):
        build(3)


def test_no_damage_is_read_as_another_binary(cache_folder):
    built, path, draw = build(), entry_of(), random.Random(0)
    sound = path.read_bytes()
    for _ in range(200):
        at = draw.randrange(len(sound))
        for damaged in sound[:at], sound[:at] + bytes([sound[at] ^ 1 << draw.randrange(8)]) + sound[at + 1 :]:
            path.write_bytes(damaged)
            assert cache.read(path) is None
    path.write_bytes(sound)
    assert cache.read(path) == built


@pytest.mark.parametrize("damage", ["empty", "text", "other record", "other kernel"])
def test_a_damaged_entry_is_rebuilt(damage, cache_folder):
    built = build()
    if damage == "other kernel":
        build(3)
        entry_of(3).replace(entry_of())
    else:
        entry_of().write_bytes({"empty": b"", "text": b"hello"}.get(damage, lzma.compress(msgpack.packb([1, 2]))))
    assert build() == built == cache.read(entry_of())


def test_a_cache_that_cannot_be_made_costs_a_warning(cache_folder):
    cache_folder.write_text("a file")
    with pytest.warns(UserWarning, match="TILEWRIGHT_CACHE"):
        assert build().entries


def test_a_failed_write_leaves_nothing_behind(cache_folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert build().entries
    assert not list((cache_folder / "gfx950").iterdir())


def test_a_write_that_the_disk_cuts_short_leaves_nothing_behind(cache_folder):
    built, before = build(), resource.getrlimit(resource.RLIMIT_FSIZE)
    entry_of().unlink()
    with pytest.warns(UserWarning, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
        try:
            cache.write(entry_of(), built)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not cache.files()


def test_a_temporary_folder_that_cannot_be_written_is_named(cache_folder, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a file"))
    with pytest.raises(TargetError, match="TMPDIR"):
        build()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("owner", "step"), [(clang, "run"), (os, "fdopen"), (Path, "replace")])
def test_a_process_killed_in_mid_build_spoils_nothing(owner, step, cache_folder, tmp_path):
    def die_there():
        tempfile.tempdir = str(tmp_path)
        setattr(owner, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        build()

    (process := multiprocessing.get_context("fork").Process(target=die_there)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not entry_of().exists()
    assert build() == cache.read(entry_of())
    assert set(cache.files()) == set(cache_folder.glob("*/*"))  # so that what it left can be pruned


def test_a_plan_does_not_outlive_a_pass_in_a_linked_folder(tmp_path):
    for name in "package", "passes":
        (tmp_path / name).mkdir()
    (tmp_path / "package" / "passes").symlink_to(tmp_path / "passes")
    before = memos._hash_compiler(tmp_path / "package")
    (tmp_path / "passes" / "defer.py").write_text("edited = True")
    assert memos._hash_compiler(tmp_path / "package") != before
