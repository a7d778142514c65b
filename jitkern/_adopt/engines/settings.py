"""vLLM's key for a traced model, and the settings behind it, by name."""

import dataclasses
import enum
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from jitkern._adopt.engines.keys import HASHED
from jitkern._adopt.inductor.details import backend_switches
from jitkern._adopt.inductor.installation import versions
from jitkern._adopt.inductor.settings import all_settings
from jitkern._model.key import digest
from jitkern._model.kinds import Facts

# vLLM 0.26 keys these, which shape no graph: three folders, and a secret.
_UNKEYED = "CUDA_HOME", "VLLM_CONFIG_ROOT", "VLLM_XLA_CACHE_PATH", "VLLM_API_KEY"
# Settings that change from one start to the next, or may be secret. They only go unnamed.
_UNNAMED = re.compile(r"(^_|port|_dir$|_id$|_ip$|_time$|_token$|_key$|^traced_|_context$)")


def key_of(model: Any) -> tuple[Facts, Facts]:
    """What decides a model's trace, and that again with vLLM's settings in place of their hash."""
    from vllm import envs
    from vllm.compilation.caching import aot_compile_hash_factors

    config, parallel = model.vllm_config, model.vllm_config.parallel_config
    factors = envs.compile_factors()
    variables = {name: _hashed(factors[name]) for name in factors if name not in _UNKEYED}
    shared = versions() | {
        "rank": f"{parallel.rank}, replica {parallel.data_parallel_index}",
        "forward": HASHED
        + sys.modules["vllm.compilation.decorators"]._model_hash_key(model.forward),
        "torch's settings": _hashed(all_settings() | backend_switches(with_attention=True)),
    }
    named = {f"variable {name}": x for name, x in variables.items() if name in os.environ}
    key = shared | variables | {"config": aot_compile_hash_factors(config)[1]}
    return key, dict(_values_in(config)) | named | shared


def _values_in(config: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(config):
        name, value = prefix + field.name, getattr(config, field.name, None)
        if _UNNAMED.search(field.name):
            continue
        if dataclasses.is_dataclass(value) and prefix.count(".") < 2:
            yield from _values_in(value, f"{name}.")
        elif isinstance(value, int | float | enum.Enum | None) or field.name.endswith("dtype"):
            yield name, str(value)
        elif isinstance(value, str | list):
            yield name, _hashed(value)


def _hashed(value: object) -> str:
    text = repr(sorted(value.items()) if isinstance(value, dict) else value)
    return HASHED + digest({"value": text})[:16]
