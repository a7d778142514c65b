"""`bundle_1.tar` is `format_1/` as the first release exported it. Never regenerate or edit it."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitkern._base.errors import BadBundle
from jitkern._storage.bundle import INDEX, MAX_BYTES, read_bundle, write_bundle
from jitkern._storage.store import entry_name
from tests.support.processes import cli, cli_json
from tests.support.stock import ENTRY_BYTES, contents, fingerprint, flip_a_bit, stock, stock_entry

RELEASED = Path(__file__).with_name("bundle_1.tar")
RELEASED_CACHE = RELEASED.parents[1] / "model/format_1"
BUNDLE = RELEASED.read_bytes()


def read(data):
    return list(read_bundle(io.BytesIO(data)))


def tar_of(*members, **index):
    """A bundle of entries, or of `(name, bytes, tar type)`."""
    buffer = io.BytesIO()
    index = json.dumps({"format": 1, "entries": len(members), **index}).encode()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for member in [(INDEX, index, tarfile.REGTYPE), *members]:
            if hasattr(member, "recipe"):
                member = entry_name(*member[:2]), member.encode(), tarfile.REGTYPE
            info = tarfile.TarInfo(member[0])
            info.size, info.type = len(member[1]), member[2]
            tar.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def test_a_released_bundle_still_imports_and_unpacks_into_a_layer(jitkern_cache, tmp_path):
    assert cli_json("import", RELEASED) == {"imported": 2, "cached": 0}
    shutil.unpack_archive(RELEASED, tmp_path, filter="data")
    assert contents(jitkern_cache.path) == contents(tmp_path) == contents(RELEASED_CACHE)


def test_the_same_entries_give_the_same_bytes_anywhere(tmp_path):
    cache = shutil.copytree(RELEASED_CACHE, tmp_path / "cache", copy_function=shutil.copyfile)
    for path in cache.rglob("*.jkc"):
        path.chmod(0o600)
    counts = cli_json("export", "any name", "--cache-dir", cache, cwd=tmp_path, TZ="Asia/Tokyo")
    assert counts == {"exported": 2}
    assert (tmp_path / "any name").read_bytes() == BUNDLE


def test_import_repairs_and_keeps_the_cap(jitkern_cache, tmp_path):
    write_bundle(bundle := tmp_path / "bundle", map(stock_entry, [5, 6, 7]))
    flip_a_bit(stock(jitkern_cache.path, [5, 6, 0])[0])
    before = fingerprint(jitkern_cache.path)
    assert "too small" in cli("import", bundle, JITKERN_MAX_SIZE=ENTRY_BYTES, status=1).stderr
    assert fingerprint(jitkern_cache.path) == before
    counts = cli_json("import", bundle, JITKERN_MAX_SIZE=3 * ENTRY_BYTES)
    assert counts == {"imported": 2, "cached": 1}
    assert list(contents(jitkern_cache.path).values()) == [
        stock_entry(n).encode() for n in (5, 6, 7)
    ]


def test_damage_in_the_last_entry_leaves_the_cache_unchanged(jitkern_cache, tmp_path):
    last = len(BUNDLE.rstrip(b"\0")) - 50
    (tmp_path / "bad").write_bytes(BUNDLE[:last] + bytes([BUNDLE[last] ^ 1]) + BUNDLE[last + 1 :])
    assert "checksum does not match" in cli("import", tmp_path / "bad", status=1).stderr
    assert list(jitkern_cache.path.iterdir()) == []


SOUND = stock_entry(1)
NAME = entry_name(*SOUND[:2])
REFUSED = {
    "empty": (b"", "not a plain tar"),
    "text": (b"kernels\n" * 999, "not a plain tar"),
    "another tar": (tar_of(SOUND)[1024:], "does not start with"),
    "newer": (tar_of(format=2, entries=None), "format 2 .* upgrade"),
    "nested": (tar_of((INDEX, b"[" * 10**5, tarfile.REGTYPE))[1024:], "is damaged"),
    "no count": (tar_of(entries="2"), "is damaged"),
    "too many": (tar_of(entries=10**9), "more than 1000000"),
    "uncounted": (tar_of(SOUND, entries=0), "more than the 0"),
    "repeated": (tar_of(SOUND, SOUND), "not an entry"),
    "parent": (tar_of(stock_entry(1, op="..")), "not an entry"),
    "deeper": (tar_of(stock_entry(1, op="../../../out")), "not an entry"),
    "version": (tar_of(SOUND._replace(compiler_version="/../../x")), "not an entry"),
    "long": (tar_of(stock_entry(1, op="o" * 256)), "not an entry"),
    "absolute": (tar_of((f"/{NAME}", SOUND.encode(), tarfile.REGTYPE)), "not an entry"),
    "link": (tar_of((NAME, b"", tarfile.SYMTYPE)), "not an entry"),
    "misplaced": (tar_of((NAME, stock_entry(1, op="..").encode(), tarfile.REGTYPE)), "another key"),
    "no recipe": (tar_of((NAME, SOUND._replace(recipe=[]).encode(), tarfile.REGTYPE)), "another"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_bundle_is_refused_with_the_cause(case):
    data, cause = REFUSED[case]
    with pytest.raises(BadBundle, match=cause):
        read(data)


def test_an_oversized_bundle_is_refused_unread(tmp_path):
    with open(shutil.copyfile(RELEASED, tmp_path / "huge"), "r+b") as file:
        file.truncate(MAX_BYTES + 1)
        with pytest.raises(BadBundle, match="larger than 64 GiB"):
            next(read_bundle(file))


def test_every_cut_at_a_block_is_caught():
    for length in range(0, len(BUNDLE.rstrip(b"\0")), 256):
        with pytest.raises(BadBundle):
            read(BUNDLE[:length])


@given(st.integers(0, 8 * len(BUNDLE) - 1))
def test_a_flipped_bit_is_caught_or_is_in_padding(bit):
    damaged = bytearray(BUNDLE)
    damaged[bit // 8] ^= 1 << bit % 8
    try:
        assert read(damaged) == read(BUNDLE)
    except BadBundle:
        return


def test_a_failed_export_keeps_the_file_that_was_there(jitkern_cache, tmp_path):
    flip_a_bit(stock(jitkern_cache.path, [1, 2])[1])
    (bundle := tmp_path / "bundle").write_text("earlier")
    assert "verify --fix" in cli("export", bundle, status=1).stderr
    assert (list(tmp_path.iterdir()), bundle.read_text()) == ([bundle], "earlier")


def test_mistaken_paths_are_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "regular file" in cli("export", tmp_path / "pipe", status=2).stderr
    assert "a/b: No such file" in cli("export", tmp_path / "a/b", status=1).stderr
    assert "No such file" in cli("import", tmp_path / "absent", status=1).stderr
    result = cli("export", tmp_path / "out", "--cache-dir", tmp_path / "absent", status=1)
    assert "does not exist" in result.stderr
