"""Whether a server may start: it finds every recorded entry, and could compile any other."""

from collections.abc import Iterator, Sequence

from jitkern._base.settings import Settings
from jitkern._cache.tiers import Tiers
from jitkern._compilers.toolchain import TOOLCHAINS, installed_version
from jitkern._cuda.driver import gpu_archs
from jitkern._manifest.trust import vouched
from jitkern._model.arch import OLDEST
from jitkern._warm.selection import Filter, Selection, select
from jitkern._warm.warming import warm_selection


def obstacles(manifests: Sequence[str], settings: Settings) -> list[str]:
    """Every reason why a server with these settings should not start on this machine."""
    only = Filter(None, None, None, manifests)
    if not (archs := sorted(gpu_archs())):
        sections = (rows for manifest in only.read()[0] for rows in manifest.rows.values())
        if any("arch" in row for rows in sections for row in rows):
            return ["it was recorded on a GPU, and none is visible here."]
    selection = select(archs or [OLDEST], only, settings)._replace(spares=[])
    if settings.remote:
        for wanted in selection.wanted:
            Tiers(settings).find(vouched(wanted.key, settings))
    checked = warm_selection(selection, settings, None, True, lambda note: None)
    return [*checked.problems, *([] if settings.strict else _without_compiler(selection))]


def _without_compiler(selection: Selection) -> Iterator[str]:
    kinds = {one.key.kind for one in selection.wanted if one.key.kind.toolchain in TOOLCHAINS}
    for needed in sorted({kind.install for kind in kinds if not installed_version(kind.name)}):
        yield f"a miss could not be compiled here. Install {needed}, or set JITKERN_STRICT=1."
