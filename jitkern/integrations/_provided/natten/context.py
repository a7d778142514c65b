"""NATTEN's switches. They have no effect, since our backward pass is always the same."""


def set_memory_usage_preference(pref: str = "default") -> None:
    pass


def use_deterministic_algorithms(mode: bool = True) -> None:
    pass


def use_kv_parallelism_in_fused_na(mode: bool = True) -> None:
    pass
