"""The id and the row of each thing that an engine saves."""

import sys
from collections.abc import Iterator

from jitkern._adopt._shared import slots
from jitkern._adopt.engines.code import edited
from jitkern._adopt.engines.keys import saved_key
from jitkern._base.settings import current_settings, log
from jitkern._manifest.ecosystems import Row
from jitkern._model.entry import Entry
from jitkern._model.key import digest


class Slot(slots.Slot):
    """`identity` is the engine's own key, as JSON. `facts` only explain a miss."""

    def __init__(self, op: str, model: str, identity: object, gpu: Row, facts: Row) -> None:
        row = {"op": op, "engine": f"vllm {sys.modules['vllm'].__version__}", "model": model, **gpu}
        row["id"] = digest(row | {"identity": identity})
        super().__init__(saved_key(row | {"sha256": ""}), "engines", row, {"facts": facts})
        self.facts, self.why = facts, ""

    def row_of(self, entry: Entry) -> Row:
        return super().row_of(entry) | {"code": entry.metadata["code"]}

    def fresh(self) -> Iterator[Entry]:
        """The entries that were made from the code as it is now."""
        for entry in self.entries():
            if names := ", ".join(edited(entry.metadata["code"])):
                self.why = f"It was recorded before an edit to {names}."
            else:
                yield entry

    def lacking(self, why: str) -> None:
        """Count a miss. Strict mode allows it, since doing without takes no compiler."""
        settings = current_settings()
        self.missed(settings._replace(strict=False))
        say = log.warning if settings.expects_hits else log.info
        say("%s is not cached, so the engine starts slower. %s", self.key, why)

    def save(self, content: bytes, code: dict[str, str]) -> None:
        self.keep(content, {"facts": self.facts, "code": code})
