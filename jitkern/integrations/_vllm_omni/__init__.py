"""The plug-in for vLLM-Omni. `JITKERN_BACKENDS` says which back ends it serves."""

from jitkern._base.environment import BACKEND_NAMES, BACKENDS, chosen

# Its list of back ends is closed, so each of ours takes the place of one. RAINFUSION_ATTN, which
# otherwise runs only on Ascend, is the one whose options have a sparsity and a schedule.
_PLACES = {"dense": "TORCH_SDPA", "sparse": "FASTVIDEO_VSA", "routed": "RAINFUSION_ATTN"}


def register() -> None:
    for name in _PLACES.keys() & chosen(BACKENDS, BACKEND_NAMES):
        from vllm_omni.diffusion.attention.backends import registry

        place = registry.DiffusionAttentionBackendEnum[_PLACES[name]]
        registry.register_diffusion_backend(place, f"{__name__}.{name}.Backend")
