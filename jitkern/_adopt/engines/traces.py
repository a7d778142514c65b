"""vLLM's traced models, with which it starts without running Dynamo.

vLLM saves a trace as one file. From torch 2.12 on, that holds the compiled pieces too. Before, each
is a further file, which an index names by its absolute path. An entry has them all. vLLM's own
folder is never read, so it cannot hide a graph from a recording.
"""

import os
import pickle
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from jitkern._adopt._shared.patching import Original
from jitkern._adopt.engines import code
from jitkern._adopt.engines.keys import TRACE
from jitkern._adopt.engines.settings import key_of
from jitkern._adopt.engines.slots import Slot
from jitkern._adopt.inductor.graphs import engine
from jitkern._adopt.inductor.slots import current_gpu
from jitkern._base.events import records_everything, warn_once
from jitkern._base.settings import current_settings
from jitkern._cache.explain import diagnose
from jitkern._manifest.trust import vouched
from jitkern._model.entry import Entry

_PLUG_INS = "vllm.general_plugins", "vllm.platform_plugins"

_unsaved: dict[str, tuple[Slot, Any]] = {}  # the models that are being traced, by vLLM's path
_loading: list[dict[Any, Any]] = []  # the index of the trace that is being loaded


def _load(original: Original, model: Any, path: str) -> Any:
    try:
        identity, facts = key_of(model)
    except (AttributeError, ImportError) as error:
        return warn_once(TRACE, f"jitkern cannot keep the traces of this vLLM: {error}")
    slot = Slot(TRACE, type(model).__name__, identity, current_gpu(), facts)
    settings = current_settings()
    recorded = vouched(slot.key, settings._replace(trust=())).vouched
    with tempfile.TemporaryDirectory(prefix="jitkern-") as folder:
        for entry in slot.fresh():
            if records_everything() and entry.sha256 not in recorded:
                slot.why = "A new recording traces the model, so that its graphs are recorded too."
                continue
            if loaded := _restore(original, model, entry, Path(folder)):
                slot.record(entry)
                return loaded
            slot.why = "It is cached, but vLLM cannot load it."
        found = diagnose(slot.key, settings, {"facts": facts})
        slot.lacking(slot.why or found.reason)
        if found.differences:
            engine.why = f"vLLM's model was not recorded like this. {found.reason}"
        _unsaved[path] = slot, model
        return original(model, os.path.join(folder, "absent"))  # which raises, if it is told to


def _restore(original: Original, model: Any, entry: Entry, folder: Path) -> Any:
    trace, index, files = pickle.loads(entry.cubin)
    (folder / "model").write_bytes(trace)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for about in index.values():
        name = about["graph_handle"][0]
        about["graph_handle"] = name, str(folder / name)
    _loading.append(index)
    engine.is_restoring = True
    try:
        return original(model, str(folder / "model"))
    finally:
        engine.is_restoring = False
        _loading.pop().clear()  # vLLM keeps it, and its files are about to go


def _index(original: Original, manager: Any, *args: Any, **options: Any) -> None:
    original(manager, *args, **options)
    manager.cache = _loading[-1] if _loading else {}


def _compile(original: Original, manager: Any, *args: Any, **options: Any) -> Any:
    """vLLM leaves a repeated layer out of the index, and finds it again by AOTAutograd's key.

    That takes time at each start, and the key is another in a process that has not run Dynamo.
    """
    piece, loaded = (*args[4:6], manager.compiler.name), manager.loaded_artifacts
    if (key := manager.cache.get(piece, {}).get("cache_key")) and key in loaded:
        return loaded[key]
    compiled = original(manager, *args, **options)
    for about in list(manager.cache.values()):
        if about["cache_key"] and loaded.get(about["cache_key"]) is compiled:
            manager.cache.setdefault(piece, about)
    return compiled


def _save(original: Original, function: Any, path: str, *rest: Any, **more: Any) -> Any:
    """vLLM calls this with a temporary name that starts with the trace's own."""
    result = original(function, path, *rest, **more)
    if named := next((one for one in _unsaved if str(path).startswith(one)), None):
        slot, model = _unsaved.pop(named)
        engine.why = ""
        index, files = {}, {}
        manager = function._artifacts.compiled_fn.vllm_backend.compiler_manager
        for piece, about in manager.cache.items():
            name, file = about["graph_handle"]
            if os.path.isfile(file):  # any other is found by its graph, which is only slower
                index[piece], files[name] = about, Path(file).read_bytes()
        content = pickle.dumps((Path(path).read_bytes(), index, files))
        slot.save(content, code.digests(_modules_of(model, function)))
    return result


def _modules_of(model: Any, function: Any) -> set[str]:
    layers = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    traced = {source.module for source in function.source_info().inlined_sources}
    plug_ins = {one.module for group in _PLUG_INS for one in entry_points(group=group)}
    return {"vllm", *layers, *traced, *plug_ins, *code.programs_own()}


WRAPPED: dict[str, Original] = {
    "torch._dynamo.aot_compile:AOTCompiledFunction.save_compiled_function": _save,
    "vllm.compilation.backends:CompilerManager.compile": _compile,
    "vllm.compilation.backends:CompilerManager.initialize_cache": _index,
    "vllm.compilation.decorators:_try_load_aot_compiled_fn": _load,
}
