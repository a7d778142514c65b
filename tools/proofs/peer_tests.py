"""Runs the unedited tests of NATTEN or of fastvideo-kernel against the packages that we provide.

    JITKERN_PROVIDE=all python tools/proofs/peer_tests.py NATTEN/tests/test_fna.py [options]

Their tests also import helpers, which we do not provide. NATTEN's come from the `src` folder beside
its tests. Its reference kernel is in a library that takes hours to build, so here the reference is
PyTorch's attention under NATTEN's own mask for FlexAttention.
"""

import functools
import math
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from jitkern import canonicalize_device, ops

PROVIDED = ["natten", *(f"natten.{x}" for x in ("backends", "context", "functional", "modules"))]
CONFIGS = [f"natten.backends.configs.cutlass{x}" for x in ("", "_hopper", "_blackwell")]
MOST_SCORES = 1 << 26


def borrow_helpers(source: Path) -> None:
    """Leaves NATTEN's own modules loaded, except for those that we provide."""
    others = [x for x in sys.meta_path if not type(x).__module__.startswith("jitkern")]
    with mock.patch("sys.meta_path", others), mock.patch("sys.path", [str(source), *sys.path]):
        for name in ("utils.testing", "utils.varlen", "backends.reference"):
            import_module(f"natten.{name}")
    theirs = {name: sys.modules.pop(name) for name in PROVIDED}
    assert "jitkern" in import_module("natten").__file__, "set JITKERN_PROVIDE"
    sys.modules["natten.context"].NattenContext = theirs["natten.context"].NattenContext
    sys.modules["natten.backends"].get_compatible_fmha_backends = lambda *_, **__: ["cutlass-fmha"]
    sys.modules["natten.utils.testing"].HAS_LIBNATTEN = sys.modules["natten"].HAS_LIBNATTEN
    sys.modules["natten.backends.reference"].reference_fna_generic = reference
    sys.modules["natten.backends.flex"].create_block_mask = lambda rule, **_: rule
    # Its tile shapes have no effect on our kernels, so one of them is as good as all.
    for module in map(sys.modules.get, CONFIGS):
        for name, listing in list(vars(module).items()):
            if name.startswith("get_all_") and name.endswith("_configs"):
                setattr(module, name, lambda x, listing=listing: listing(x)[:1])


def reference(query, key, value, return_lse, **options):
    """A few slices of the first axis at a time, with the keys that those can see."""
    grid, device = query.shape[1:-2], query.device
    names = "kernel_size", "stride", "dilation", "is_causal"
    axes = sys.modules["natten.utils.checks"].check_all_args(len(grid), *map(options.get, names))

    def mask(axis: int, queries=slice(None)):
        settings = [each[axis : axis + 1] for each in (tuple(grid), *axes)]
        rule = sys.modules["natten.backends.flex"].get_na_flex_mask(device.type, 1, *settings)
        tokens = torch.arange(grid[axis], device=device, dtype=torch.int32)
        return rule(None, None, tokens[queries, None], tokens[None])

    def attend(outer, *tensors):
        q, k, v = (x.flatten(1, -3).transpose(1, 2) for x in tensors)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        whole = functools.reduce(torch.kron, inner, outer.contiguous())
        return F.scaled_dot_product_attention(q, k, v, whole).transpose(1, 2)

    inner, parts = [mask(axis) for axis in range(1, len(grid))], []
    step = max(MOST_SCORES // (math.prod(grid) * math.prod(grid[1:])), 1)
    for first in range(0, grid[0], step):
        outer = mask(0, rows := slice(first, first + step))
        seen = outer.any(0).nonzero()[:, 0]
        tensors = query[:, rows], key[:, seen], value[:, seen]
        parts.append(checkpoint(attend, outer[:, seen], *tensors, use_reentrant=False))
    return torch.cat(parts, 1).unflatten(1, grid)


def name_private_helpers(source: Path) -> None:
    """Gives our functions the private names by which fastvideo-kernel's tests call theirs."""
    package, blocks = (import_module(f"fastvideo_kernel{x}") for x in ("", ".block_sparse_attn"))
    blocks._map_to_index = ops.map_to_index
    blocks.block_sparse_attn_triton = blocks.block_sparse_attn_from_indices
    package.vsa_utils._canonicalize_device = canonicalize_device
    # This one only packs sequences, and then calls us.
    with mock.patch.object(package, "__path__", [str(source)]):
        import_module("fastvideo_kernel.block_sparse_attn_varlen")
    # Without this, the tests of 256-token blocks are skipped. We do not use it.
    for name in ("flash_attn", "flash_attn.cute", "flash_attn.cute.block_sparsity"):
        sys.modules.setdefault(name, ModuleType(name))


@pytest.fixture(autouse=True)
def past_refusals(request, monkeypatch):
    """A sweep of NATTEN's would stop at its first head that is too large. It fails at its end."""
    name, refused = "_test_all_dtypes_against_reference", []
    check = getattr(request.instance, name, None)

    def attempt(*args, **kwargs):
        try:
            check(*args, **kwargs)
            refused.append(False)
        except ValueError as error:
            refused.append(True)
            if "takes a head size" not in str(error):
                raise

    if check:
        monkeypatch.setattr(request.instance, name, attempt)
    yield
    assert not any(refused), f"{sum(refused)} of {len(refused)} cases have too large a head"


def main() -> None:
    tests = Path(sys.argv[1].partition("::")[0]).absolute()
    for folder in tests.parents:
        if (folder / "src/natten").is_dir():
            borrow_helpers(folder / "src")
        if (folder / "python/fastvideo_kernel").is_dir():
            name_private_helpers(folder / "python/fastvideo_kernel")
    torch.backends.cuda.enable_cudnn_sdp(False)  # which compiles for each of their random shapes
    sys.exit(pytest.main(sys.argv[1:], [sys.modules[__name__]]))


if __name__ == "__main__":
    main()
