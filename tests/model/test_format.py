"""`format_1/` is a cache as the first release wrote it. Never regenerate or edit it."""

import hashlib
import runpy
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern
from jitkern._base.errors import DamagedEntry
from jitkern._model.entry import decode
from tests.support.processes import cli_json
from tests.support.project import entries

RELEASED = Path(__file__).with_name("format_1")
ENTRY = entries(RELEASED)[0].read_bytes()


def test_a_released_cache_still_serves(jitkern_cache):
    shutil.copytree(RELEASED / "v1", jitkern_cache.path / "v1")
    jitkern.configure(strict=True)
    kernels = runpy.run_path(str(RELEASED / "sources/declared.py"))["KERNELS"]
    cubins = {kernel.variant().compile("sm_90") for kernel in kernels}
    assert cubins == {decode(path.read_bytes()).cubin for path in entries(RELEASED)}
    assert cli_json("verify")["sound"] == 2


def test_an_entry_is_written_as_it_was_released():
    assert decode(ENTRY).encode() == ENTRY


@given(st.integers(0, 8 * len(ENTRY) - 1))
def test_any_flipped_bit_is_caught(bit):
    damaged = bytearray(ENTRY)
    damaged[bit // 8] ^= 1 << bit % 8
    with pytest.raises(DamagedEntry):
        decode(bytes(damaged))


@given(st.integers(0, len(ENTRY) - 1))
def test_any_cut_is_caught(length):
    with pytest.raises(DamagedEntry):
        decode(ENTRY[:length])


def test_another_format_is_named():
    body = ENTRY[:8] + (2).to_bytes(4, "little") + ENTRY[12:-32]
    with pytest.raises(DamagedEntry, match="format 2"):
        decode(body + hashlib.sha256(body).digest())


@pytest.mark.parametrize("field", ["blocks_per_program", "scratch_bytes", "cluster"])
def test_text_in_place_of_a_number_never_reaches_a_launchers_source(field):
    entry, code = decode(ENTRY), "print('on the host')"
    launch = entry.launch._replace(**{field: [code, 1, 1] if field == "cluster" else code})
    with pytest.raises(DamagedEntry, match="not a whole number"):
        decode(entry._replace(launch=launch).encode())
