"""Which files hold a transformer's own checkpoint, and the gates in them.

diffusers keeps only the name that a model was loaded by, without the subfolder, variant, revision
or cache folder. So the files are noted as it loads them. Failing that, the weights are compared.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.single_file_utils import _extract_repo_id_and_weights_name
from diffusers.models.model_loading_utils import load_state_dict
from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

GATE = "to_gate_compress"

Checkpoint = tuple[Path, ...]  # its shards
Source = str | os.PathLike[str]

_NOTED = "_jitkern_checkpoint"  # on a model: the files with its gates, or () if it has none
_SINGLE_FILE = "pretrained_model_link_or_path_or_dict"
_STATE_DICT = (Path("<state dict>"),)  # no file, so reading its gates is an error
_WEIGHTS = "diffusion_pytorch_model*"
_SHARD = re.compile(r"-\d+-of-\d+")
_HOW = "Pass gates=<its folder or file>, or gates=False to leave the coarse term out"


def note_checkpoints(kind: Any) -> None:
    """From now on, each model of this class remembers where its gates are."""
    _note_after(kind, "from_config", _of_config)
    _note_after(kind, "_load_pretrained_model", _of_pretrained)
    _note_after(kind, "from_single_file", _of_single_file)


def _note_after(kind: Any, method: str, find: Callable[..., Checkpoint | None]) -> None:
    load = getattr(kind, method).__func__
    signature = inspect.signature(load)

    @wraps(load)
    def load_and_note(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind_partial(*args, **kwargs).arguments
        if isinstance(state := arguments.get(_SINGLE_FILE), dict):
            arguments[_SINGLE_FILE] = dict.fromkeys(state)  # loading empties it
        result = load(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        setattr(model, _NOTED, find(**arguments))
        return result

    setattr(kind, method, classmethod(load_and_note))


def _of_config(**_: Any) -> None:
    """A name in its config may be that of any earlier model, and need not be found."""


def _of_pretrained(resolved_model_file: list[str], loaded_keys: list[str], **_: Any) -> Checkpoint:
    has_gates = any(GATE in name for name in loaded_keys)
    return tuple(Path(file).absolute() for file in resolved_model_file if has_gates)


def _of_single_file(**arguments: Any) -> Checkpoint | None:
    if isinstance(file := arguments[_SINGLE_FILE], dict):
        return _STATE_DICT if any(GATE in name for name in file) else ()
    if not os.path.isfile(file):
        where = {name: arguments.get("kwargs", {}).get(name) for name in ("cache_dir", "revision")}
        file = try_to_load_from_cache(*_extract_repo_id_and_weights_name(file), **where)
    return (Path(file).absolute(),) if isinstance(file, str | os.PathLike) else None


def find_checkpoint(model: Any, source: Source | None) -> Checkpoint:
    """The files of `model`'s gates: in `source`, or else where it came from. () if it has none."""
    found = _own(model, is_needed=source is None)
    if source is not None:
        if str(source) != str(model.config.get("_name_or_path")):
            found = [one for one in found if one and _lies_in(one[0], source)]
        if not any(map(read_gates, found)):
            found = _without_variants(_likeliest(model, _checkpoints_in(_local(source)))[0])
    if not any(gates := [read_gates(one) for one in found]):
        if source is None:
            return ()
        raise ValueError(f"{source} has no {GATE} weights for this transformer")
    if not all(_are_equal(gates[0], other) for other in gates[1:]):
        files = ", ".join(str(one[0]) for one in found)
        raise ValueError(f"cannot tell which of these has this model's gates: {files}. {_HOW}")
    return found[0]


def _own(model: Any, is_needed: bool) -> list[Checkpoint]:
    """The checkpoints that the model may have come from."""
    if (noted := vars(model).get(_NOTED)) is not None:
        return [noted]
    if not (name := model.config.get("_name_or_path")):
        return []
    path = Path(name)
    folders = [path] if path.exists() else sorted(_hub_folder(name).glob("snapshots/*"))
    found, may_match = _likeliest(model, (one for f in folders for one in _checkpoints_in(f)))
    if found and may_match:
        return found
    if is_needed and not found and _NOTED not in vars(model):
        raise ValueError(
            f"cannot find the weights of {name}, to see whether they have gates. {_HOW}, or "
            "import jitkern.integrations.diffusers before you load the model"
        )
    if is_needed and any(map(read_gates, found)):
        raise ValueError(f"{name} has gates, but for other weights than this model's. {_HOW}")
    return []


def _likeliest(model: Any, checkpoints: Iterable[Checkpoint]) -> tuple[list[Checkpoint], bool]:
    """Those that fit the model best, and whether their weights may be the model's."""
    # No quantiser or adapter changes these, and they are small.
    norms = {name: x for name, x in model.named_parameters() if name.endswith(".norm_q.weight")}
    matching, unknown, others = [], [], []
    for one in checkpoints:
        saved = _read(one, norms.__contains__)
        if not (saved or read_gates(one)):
            continue  # another part of the pipeline
        if not saved or any(norms[name].is_meta for name in saved):
            unknown.append(one)
        elif all(torch.equal(x.to(norms[name]), norms[name]) for name, x in saved.items()):
            matching.append(one)
        else:
            others.append(one)
    if matching or unknown:
        return (matching if any(map(read_gates, matching)) else unknown or matching), True
    return others, False


def _without_variants(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """As in diffusers, a folder means its plain weights if it has any."""
    plain = {one[0].parent: one for one in checkpoints if len(one[0].suffixes) == 1}
    return [one for one in checkpoints if plain.get(one[0].parent, one) is one]


def _are_equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def _hub_folder(name: Source) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{str(name).replace('/', '--')}")


def _lies_in(file: Path, source: Source) -> bool:
    if not (path := Path(source).expanduser()).exists():
        return _hub_folder(source).name in file.parts
    return any(place.exists() and place.samefile(path) for place in (file, *file.parents[:2]))


def _local(source: Source) -> Path:
    if (path := Path(source).expanduser()).exists():
        return path
    patterns = [f"{folder}{_WEIGHTS}.safetensors" for folder in ("", "transformer*/")]
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(f"{source} is no path, and the Hub does not give it: {error}") from error


def _checkpoints_in(path: Path) -> Iterator[Checkpoint]:
    """Those of a model's or a pipeline's folder, or the one that a file is a shard of."""
    if path.is_file():
        yield tuple(sorted(f for f in path.parent.iterdir() if _whole(f) == _whole(path)))
        return
    files = [*path.glob(_WEIGHTS), *path.glob(f"*/{_WEIGHTS}")]
    shards: dict[Path, list[Path]] = {}
    for file in sorted(f for f in files if f.suffix in (".safetensors", ".bin")):
        shards.setdefault(_whole(file), []).append(file)
    for whole, checkpoint in shards.items():
        if whole.suffix != ".bin" or whole.with_suffix(".safetensors") not in shards:
            yield tuple(checkpoint)


def _whole(file: Path) -> Path:
    return file.with_name(_SHARD.sub("", file.name))


def read_gates(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return _read(checkpoint, lambda name: GATE in name)


def _read(checkpoint: Checkpoint, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for file in checkpoint:
        try:
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as saved:
                    found |= {n: saved.get_tensor(n) for n in filter(is_wanted, saved.keys())}
            else:
                found |= {n: x for n, x in load_state_dict(str(file)).items() if is_wanted(n)}
        except (OSError, ValueError, SafetensorError) as error:
            raise ValueError(f"cannot read {file} for its gates ({error}). {_HOW}") from None
    return found
