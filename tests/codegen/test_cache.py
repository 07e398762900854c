import multiprocessing
import os
import tempfile

import pytest

from torchweld._codegen import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWELD_CACHE", str(tmp_path))
    cache.write("key", b"code")
    return tmp_path / "kernels"


def test_an_entry_is_read_back():
    assert (cache.read("key"), cache.read("other")) == (b"code", None)


@pytest.mark.parametrize("damage", [lambda entry: entry[:-1], lambda entry: b"", lambda entry: entry[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(folder, damage):
    (folder / "key.o").write_bytes(damage((folder / "key.o").read_bytes()))
    assert cache.read("key") is None
    cache.write("key", b"again")
    assert cache.read("key") == b"again"


def test_an_entry_under_another_name_is_a_miss(folder):
    (folder / "key.o").rename(folder / "other.o")
    assert cache.read("other") is None


def test_a_folder_that_others_can_write_is_not_used(folder):
    folder.chmod(0o777)
    cache.write("other", b"code")
    assert cache.read("key") is None and os.listdir(folder) == ["key.o"]


def test_a_read_only_folder_still_serves(monkeypatch):
    def refuse(**_):
        raise PermissionError  # a mode would not stop root

    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    cache.write("other", b"code")
    assert (cache.read("key"), cache.read("other")) == (b"code", None)


def test_a_path_that_is_no_folder_disables_the_cache(folder, monkeypatch):
    monkeypatch.setenv("TORCHWELD_CACHE", str(folder / "key.o"))
    cache.write("key", b"code")
    assert cache.read("key") is None


def test_the_oldest_entry_makes_room(folder, monkeypatch):
    os.utime(folder / "key.o", (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * (folder / "key.o").stat().st_size)
    cache.write("second", b"code")
    cache.write("third", b"code")
    assert sorted(os.listdir(folder)) == ["second.o", "third.o"]


def test_an_entry_that_is_read_stays_longest(folder, monkeypatch):
    cache.write("second", b"code")
    os.utime(folder / "key.o", (0, 0))
    os.utime(folder / "second.o", (1, 1))
    cache.read("key")
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * (folder / "key.o").stat().st_size)
    cache.write("third", b"code")
    assert sorted(os.listdir(folder)) == ["key.o", "third.o"]


def test_eviction_leaves_what_torchweld_did_not_write(folder, tmp_path, monkeypatch):
    entry = (folder / "key.o").read_bytes()
    (folder / "album.o").mkdir()
    names = ["notes.txt", f"Tile_{'0' * 32}.o", "tmpab12cd34", f".draft-{'0' * 16}-{'0' * 16}-abcdefgh", "é.o"]
    copies = ["key", "key.o.bak", "copy.o", "album.o/key.o", "../key.o"]
    contents = dict.fromkeys(names, b"mine" * 99) | dict.fromkeys(copies, entry)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
        os.utime(folder / name, (0, 0))
    (folder / "key.o").unlink()
    (folder / "key.o").symlink_to(tmp_path / "key.o")
    (folder / "linked").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe.o")
    before = set(os.listdir(folder))
    monkeypatch.setattr(cache, "MAX_BYTES", len(entry))
    cache.write("key", b"code")
    cache.write("second", b"code")
    os.utime(folder / "second.o", (1, 1))
    cache.write("third", b"code")
    assert set(os.listdir(folder)) == before | {"third.o"} and (folder / "key.o").is_symlink()
    assert {name: (folder / name).read_bytes() for name in contents} == contents


def test_the_draft_of_a_killed_process_makes_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * (folder / "key.o").stat().st_size)
    with cache.new_draft(folder) as draft:
        draft.write_bytes(b"half")
        os.utime(draft, (0, 0))
        cache.write("second", b"code")
        assert sorted(os.listdir(folder)) == ["key.o", "second.o"]


def test_only_the_user_can_read_it(folder):
    assert not any(path.stat().st_mode & 0o077 for path in (folder, folder / "key.o"))


def test_a_failed_write_leaves_no_draft(folder):
    (folder / "other.o").mkdir()
    cache.write("other", b"code")
    assert sorted(os.listdir(folder)) == ["key.o", "other.o"]


def test_two_processes_write_and_evict_at_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 16)

    def churn():
        hits = 0
        for number in range(300):
            key, code = f"key{number % 7}", bytes([number % 7]) * (1 << 14)
            cache.write(key, code)
            found = cache.read(key)
            assert found in (None, code)
            hits += found is not None
        assert hits

    workers = [multiprocessing.get_context("fork").Process(target=churn) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MAX_BYTES
