"""The patches among diffusers' other changes to a model, and on its copies."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.hooks import HookRegistry, apply_group_offloading
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from jitkern import ops
from jitkern.integrations.diffusers import (
    _wan_fusions,
    enable_sparse_attention,
    enable_wan_fusions,
    remove_patches,
)
from tests.support import video_models


def cache(model):
    model.enable_cache(FirstBlockCacheConfig(threshold=-1))  # which skips no block


def offload(model):
    pytest.importorskip("accelerate")
    apply_group_offloading(model, torch.device("cpu"), num_blocks_per_group=1)


def stop_offloading(model):
    HookRegistry.check_if_exists_or_initialize(model).remove_hook("group_offloading")


def add_accelerates_hooks(*modules):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in modules:
        hooks.add_hook_to_module(module, hooks.ModelHook())


def remove_accelerates_hooks(model):
    pytest.importorskip("accelerate.hooks").remove_hook_from_module(model, recurse=True)


HOOKS = {
    "cache": (cache, lambda model: model.disable_cache()),
    "offloading": (offload, stop_offloading),
    "both": (lambda model: (offload(model), cache(model)), lambda model: model.disable_cache()),
    "accelerate": (lambda model: add_accelerates_hooks(*model.blocks), remove_accelerates_hooks),
}


@pytest.fixture
def fused_blocks(monkeypatch):
    """Runs a case, and says how many blocks took the fused path, which does no work."""
    fused = mock.Mock(side_effect=lambda block, x, *_: x + 1)
    monkeypatch.setattr(_wan_fusions, "_fused", fused)
    monkeypatch.setattr(_wan_fusions, "refuse", lambda x: "")

    def run(case):
        fused.reset_mock()
        with case.model.cache_context("cond"):
            case.run()
        return fused.call_count

    return run


@pytest.mark.parametrize("name", HOOKS)
def test_the_fusions_and_hooks_go_on_and_off_in_any_order(fused_blocks, name):
    stock = video_models.wan("cpu")
    for order in sorted(set(itertools.permutations(2 * ["hook", "fuse"]))):
        case = stock._replace(model=copy.deepcopy(stock.model))
        changes = {"hook": iter(HOOKS[name]), "fuse": iter([enable_wan_fusions, remove_patches])}
        for i, change in enumerate(order):
            next(changes[change])(case.model)
            is_on = order[: i + 1].count("fuse") == 1
            assert fused_blocks(case) == 2 * is_on, order[: i + 1]


def test_a_layer_whose_hook_was_removed_is_fused_again(fused_blocks):
    case = video_models.wan("cpu")
    enable_wan_fusions(case.model)
    add_accelerates_hooks(case.model.blocks[0].norm2)
    assert fused_blocks(case) == 1
    remove_accelerates_hooks(case.model)
    assert fused_blocks(case) == 2


@pytest.mark.parametrize("name", ["wan", "hunyuan_video", "minimax_h3"])
@pytest.mark.parametrize("patches_first", [True, False])
def test_dense_layers_use_the_chosen_back_end_and_it_outlasts_the_patch(
    monkeypatch, name, patches_first
):
    case, math = video_models.CASES[name]("cpu"), AttentionBackendName._NATIVE_MATH
    backend = mock.Mock(side_effect=lambda query, **_: query)
    monkeypatch.setitem(_AttentionBackendRegistry._backends, math, backend)
    processors = case.model.attn_processors

    def layers_served():
        backend.reset_mock()
        case.run()
        tokens = [call.kwargs["key"].shape[:2] for call in backend.call_args_list]
        return sum(batch for batch, length in tokens if length >= torch.Size(case.grid).numel())

    if not patches_first:
        case.model.set_attention_backend(math.value)
    with enable_sparse_attention(case.model, topk=1, dense_steps=1):
        if patches_first:
            case.model.set_attention_backend(math.value)
        dense = layers_served()
    assert dense == layers_served() == 2 * len(case.inputs["hidden_states"])
    assert case.model.attn_processors == processors


def test_a_processor_that_was_set_under_the_patch_stays():
    model = video_models.wan("cpu").model
    with enable_sparse_attention(model, topk=1):
        model.blocks[0].attn1.set_processor(chosen := WanAttnProcessor())
    assert model.blocks[0].attn1.processor is chosen


def state(model):
    """All that a patch might leave behind."""
    return [
        (type(x), sorted(vars(x)), len(x._forward_hooks), len(x._forward_pre_hooks))
        for x in model.modules()
    ], [type(x) for x in model.attn_processors.values()]


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("how", ["remove_patches", "patched anew"])
def test_a_copy_is_unpatched_by_itself(monkeypatch, how, duplicate):
    monkeypatch.setattr(ops, "joint_video_sparse_attn", lambda q, k, v, topk, **_: v * topk)
    case = video_models.wan("cpu")
    stock, before = case.run(), state(case.model)
    enable_wan_fusions(case.model)
    enable_sparse_attention(case.model, topk=1, gates=video_models.random_gates(case))
    sparse, patched = case.run(), state(case.model)
    twin = case._replace(model=duplicate(case.model))
    assert torch.equal(twin.run(), sparse) and not torch.equal(sparse, stock)
    if how == "remove_patches":
        remove_patches(twin.model)
    else:
        with enable_wan_fusions(twin.model), enable_sparse_attention(twin.model, topk=2):
            assert not torch.equal(twin.run(), sparse)
            with pytest.raises(ValueError, match="already has sparse attention"):
                enable_sparse_attention(twin.model, topk=3)
    assert state(twin.model) == before and torch.equal(twin.run(), stock)
    assert state(case.model) == patched and torch.equal(case.run(), sparse)


def test_an_old_patch_does_not_remove_a_newer_one():
    model = video_models.wan("cpu").model
    old = enable_sparse_attention(model, topk=1)
    remove_patches(model)
    enable_sparse_attention(model, topk=1)
    patched = state(model)
    old.remove()
    assert state(model) == patched
    with pytest.raises(TypeError, match="Module, not str"):
        remove_patches("a pipeline")
