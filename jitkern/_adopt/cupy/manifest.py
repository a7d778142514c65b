"""CuPy's section of a manifest, and the entries that its rows ask for."""

from collections.abc import Iterator

from jitkern._adopt.cupy.headers import edits
from jitkern._adopt.cupy.keys import SOURCE, cupy_key
from jitkern._compilers.nvrtc import cupy_release
from jitkern._manifest.ecosystems import Row, Section
from jitkern._manifest.findings import Finding, Gap, Wanted
from jitkern._manifest.format import Manifest


def _check(row: Row) -> None:
    for field in ("flags", "names", "headers"):
        if not all(isinstance(item, str) for item in row.get(field, ())):
            raise ValueError(f'"{field}" must be a list of strings, not {row[field]!r:.80}')
    if len(row.get("headers", ())) != len(row["sources"]) - 1:
        raise ValueError('"headers" must name each of the "sources" but the first')


SECTIONS = {
    "cupy": Section(
        {"op": str, "cupy": str, "flags": list, "sources": list},
        {"arch": str, "names": list, "headers": list, "edited_headers": str},
        _check,
    )
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    # An unusual distribution's name follows its version.
    installed = manifest.rows["cupy"] and (cupy_release() or "").partition("-")[0]
    for row in manifest.rows["cupy"]:
        if installed != row["cupy"]:
            here = f"this is {installed}" if installed else "it is not installed"
            what = f"{row['op']} was recorded with CuPy {row['cupy']}, and {here}"
            yield Gap(row["op"], f"{what}. Install that version, or record into a new manifest.")
        elif row.get("edited_headers") != edits():
            what = f"{row['op']} was recorded with other headers of CuPy than these"
            yield Gap(row["op"], f"{what}, in the same version. Record again, into a new manifest.")
        else:
            names = f"project/{SOURCE}", *row.get("headers", ())
            texts = (source.text for source in manifest.sources_of(row))
            yield Wanted(cupy_key(row, dict(zip(names, texts, strict=True)), arch), manifest.path)
