"""Judges what the processes of adoption.py found for one workload."""

import re
from collections import Counter

from adoption_worker import LARGE, RECORDED

# Of an output's largest magnitude, and two steps of bfloat16 there. Another binary for the same
# kernel may add in another order.
TOLERANCE = 2**-6

VARIED = re.compile(
    r"(\w+): these constants varied in the recording, and a new value would miss: (.*)"
)
DIFFERENCE = re.compile(r"(?:option )?(\S+) \((.*?) wanted, (.*?) cached\)")
RUN_TIME_TYPE = re.compile(r"\*?(i|u|fp|bf)\d+\S*")


def cause(miss):
    """The kernel that missed, and the constants in which its nearest entry differs."""
    differences = DIFFERENCE.findall(miss.partition("The nearest entry differs in ")[2])
    names = [name for name, *sides in differences if not any(map(RUN_TIME_TYPE.fullmatch, sides))]
    return miss.partition(" (")[0], tuple(names)


def error(scratch, name, index):
    """How far the served outputs of one request are from plain Triton's."""
    import torch

    served, alone = (
        torch.load(scratch / f"{role}-{name}-{index}.pt") for role in ("serve", "alone")
    )
    errors = [
        (one.float() - other.float()).abs().max() / other.float().abs().max()
        for one, other in zip(served, alone, strict=True)
    ]
    return torch.stack(errors).max().nan_to_num(torch.inf).item()


def hashes(answers):
    return [answer.get("hashes") for answer in answers]


def claims(name, found, scratch):
    """Each claim, with whether it holds. `found` has each process's findings by its role."""
    recorded, alone, served = (found[role] for role in ("record", "alone", "serve"))
    expected = hashes(recorded["answers"])
    answered = [answer for answer in served["answers"] if "miss" not in answer]
    yield "recording benchmarked each tuner", recorded["benchmarked"] == found["tuners"]
    yield "nothing went unrecorded", recorded["uncached"] == served["uncached"] == 0
    yield "serving compiled nothing", served["compiles"] == served["triton_files"] == 0
    yield "serving benchmarked nothing", served["benchmarked"] == 0
    yield "the reference ran without jitkern", alone["compiles"] is None
    yield "the outputs are finite and not all zero", all(answer["sound"] for answer in answered)
    for whose, other in ("the recording's", recorded), ("Triton's alone", alone):
        first = [hashes(one["answers"][: len(expected)]) for one in (served, other)]
        yield f"as recorded, they equal {whose} in every bit", first[0] == first[1]
    if name in LARGE:
        unasked = recorded["adopted_unasked"] and served["adopted_unasked"]
        yield "it was adopted with no import of jitkern", unasked
        yield from miss_claims(found)
        yield from output_claims(name, found, scratch)


def miss_claims(found):
    served, exact = (found[role]["answers"][len(RECORDED) : -1] for role in ("serve", "exact"))
    count, without = (sum("miss" not in answer for answer in one) for one in (served, exact))
    yield f"{count} of {len(served)} sizes were served ({without} with JITKERN_EXACT)", count > 0
    notes = filter(None, map(VARIED.fullmatch, found["check"]["notes"]))
    named = {(note[1], constant) for note in notes for constant in note[2].split(", ")}
    misses = [answer["miss"] for answer in found["serve"]["answers"] if "miss" in answer]
    for (kernel, constants), times in Counter(map(cause, misses)).items():
        if constants and all((kernel, constant) in named for constant in constants):
            yield f"{times} missed for {', '.join(constants)} of {kernel}, as the check said", True
        else:
            example = next(miss for miss in misses if cause(miss) == (kernel, constants))
            yield f"{times} missed with no warning from the check, such as: {example}", False


def output_claims(name, found, scratch):
    served, exact, alone = (hashes(found[role]["answers"]) for role in ("serve", "exact", "alone"))
    same = [index for index, one in enumerate(exact) if one]
    equal = all(served[index] == alone[index] for index in same)
    yield f"the {len(same)} requests that had their exact binaries equal Triton's alone", equal
    others = [index for index, one in enumerate(served) if one and not exact[index]]
    errors = [error(scratch, name, index) for index in others if served[index] != alone[index]]
    worst = max(errors, default=0)
    yield (
        f"of the {len(others)} that had substitutes, {len(others) - len(errors)} equal it too, and "
        f"the worst error is {worst:.2g} of the largest value (limit {TOLERANCE:.2g})",
        worst <= TOLERANCE,
    )


def device_times(name, found):
    served, alone = found["time-served"], found["time-alone"]
    how = "substitutes" if served["substitutions"] else "no substitute needed"
    return (
        f"{name} at {LARGE[name]}: {served['device_us']} us on the device as served ({how}), "
        f"{alone['device_us']} us with Triton's exact binaries"
    )
