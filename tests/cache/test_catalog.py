"""The catalog only saves time: the folders say what is cached."""

import shutil

import pytest

from jitkern._adopt.triton.keys import tuning_key
from jitkern._base.memo import forget
from jitkern._base.settings import current_settings
from jitkern._cache.catalog import family_of
from jitkern._cache.nearest import MOST_READ
from jitkern._cache.tiers import Tiers
from jitkern._model.entry import unlaunched
from jitkern._storage.store import Store


def key(size, gpu="H100"):
    row = {"op": "k", "gpu": gpu, "arch": "sm_90", "key": f"({size},)", "candidates": "0"}
    return tuning_key(row, {"k.py": "text"})


def keep(*keys):
    for one in keys:
        Tiers(current_settings()).put(one, unlaunched(one, "3.9.0", {"config": {}}))


def sizes():
    return family_of(key(0), lambda summaries: sorted(values[0] for *_, values in summaries))


def test_every_key_of_the_family_is_found_and_no_entry_is_read(jitkern_cache, monkeypatch):
    keep(key(1, "H200"), *map(key, range(MOST_READ + 1)))
    monkeypatch.delattr(Store, "read")
    assert sizes() == list(range(MOST_READ + 1))


@pytest.mark.parametrize("kept_bytes", [0, -1, -5])
def test_a_lost_or_cut_file_loses_no_key(jitkern_cache, kept_bytes):
    keep(key(1), key(2))
    file = jitkern_cache.path / "v1/catalog/sm_90/k"
    file.write_bytes(file.read_bytes()[:kept_bytes])
    keep(key(3))
    assert sizes() == [1, 2, 3]
    forget()
    assert sizes() == [1, 2, 3]


def test_a_process_sees_keys_come_and_go(jitkern_cache):
    keep(key(1))
    assert sizes() == [1]
    shutil.rmtree(jitkern_cache.path / "v1/sm_90")
    keep(key(2), key(3))
    assert sizes() == [2, 3]
