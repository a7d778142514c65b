"""Keeps what the tools say of themselves, for the workers that lack them."""

import os

from jitkern._adopt.native.keys import TOOLS_KEY
from jitkern._adopt.native.tools import ON_PATH, PROBES, ask, locate, usual
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings, current_settings
from jitkern._cache.tiers import Tiers
from jitkern._model.entry import unlaunched
from jitkern._model.key import ARTIFACT_FORMAT

Answers = dict[str, dict[str, list[str]]]  # by tool and question, what goes to stdout and stderr

_kept: Memo[Settings, None] = Memo()


def cached_answers() -> Answers:
    settings = current_settings()
    # A worker that names no manifest can take no build from the shared tier, so it does not ask.
    found = Tiers(settings).find(TOOLS_KEY, local=not settings.trust)
    return found[0].metadata.get("answers", {}) if found else {}


def keep_answers() -> None:
    """Cache and record those of this machine's tools, once."""
    from jitkern._manifest.recording import record

    def keep() -> None:
        before = cached_answers()
        answers = before | {tool: said for tool in PROBES if (said := _answers_of(tool))}
        if answers != before:
            entry = unlaunched(TOOLS_KEY, ARTIFACT_FORMAT, {"answers": answers})
            Tiers(settings).put(TOOLS_KEY, entry)
        record("native_tools", {"op": TOOLS_KEY.op, "answers": answers})

    _kept.once(settings := current_settings(), keep)


def _answers_of(tool: str) -> dict[str, list[str]]:
    if not (real := usual(tool, os.environ)):
        return {}
    said = {question: ask(real, question, os.environ) for question in PROBES[tool]}
    found = {
        question: [reply.stdout, reply.stderr]
        for question, reply in said.items()
        if not reply.status
    }
    return found | ({ON_PATH: ["", ""]} if locate(tool, os.environ) else {})
