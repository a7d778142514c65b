"""What really ran in each of a pipeline's models."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from jitkern.integrations.diffusers._patch import Patch
from jitkern.ops._shared import tally
from jitkern.ops._shared.tally import Choice


class Row(NamedTuple):
    component: str
    part: str
    implementation: str  # "torch" or "diffusers" if it is none of ours
    calls: int
    reason: str  # why none of higher rank ran


@dataclass
class Report:
    """Print it, or read its fields."""

    patches: dict[str, str]  # what each component was given, or why it was left alone
    rows: list[Row] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for component, patches in self.patches.items():
            lines.append(f"{component}: {patches}")
            for owner, part, implementation, calls, reason in self.rows:
                if owner == component:
                    lines.append(f"  {part:24} {implementation:11}{calls:6}  {reason}".rstrip())
        return "\n".join(lines)


def report_of(patches: Mapping[str, str], counts: Mapping[str, Counter[Choice]]) -> Report:
    report = Report(dict(patches))
    for component, choices in counts.items():
        if not choices:
            report.patches[component] += "; it has not run, or torch.compile hid its calls"
        for (part, implementation, reasons), calls in sorted(choices.copy().items()):
            names = {why: [name for name, its in reasons if its == why] for _, why in reasons}
            reason = "; ".join(f"not {' or '.join(names[why])}: {why}" for why in names)
            report.rows += [Row(component, part, implementation, calls, reason)] if part else []
    return report


def is_fused(part: str, refusal: str) -> bool:
    """Notes why a part is left to diffusers' own code, if there is a reason."""
    if refusal:
        tally.count(part, "diffusers", (("jitkern", refusal),))
    return not refusal


def watch(patch: Patch, model: nn.Module) -> Counter[Choice]:
    """The choices made in a model's calls from now on. An autoencoder is not called as a whole."""
    counts: Counter[Choice] = Counter()
    if methods := [name for name in ("encode", "decode") if hasattr(model, name)]:
        for name in methods:
            patch._wrap(model, name, _counted, counts)
    else:
        patch._on_removal(model, model.register_forward_pre_hook(partial(_count_in, counts)).remove)
        after = model.register_forward_hook(partial(_count_in, None), always_call=True)
        patch._on_removal(model, after.remove)
    return counts


def _counted(method: Callable[..., Any], counts: Counter[Choice], /, *args: Any, **kw: Any) -> Any:
    if torch.compiler.is_compiling():
        return method(*args, **kw)
    with tally.counting(counts):
        return method(*args, **kw)


def _count_in(counts: Counter[Choice] | None, *_: object) -> None:
    if not torch.compiler.is_compiling():
        tally.current.set(counts)
