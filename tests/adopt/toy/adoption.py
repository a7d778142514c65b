from jitkern._adopt._shared.patching import begin
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import get
from jitkern._manifest.recording import record
from jitkern._manifest.trust import vouched, voucher

from .keys import key_of


def adopt(owner):
    if patches := begin("toy", owner):
        patches.wrap("toylib:build", build)


def build(original, op, text):
    entry = get(vouched(key_of(op, text), current_settings()))
    record("toy", {"op": op, "text": text, **voucher(entry)})
    return entry.cubin
