"""Each model that the sparse patch takes, with inputs and the layout of its sequence.

On a GPU the blocks have their real width. On the CPU they are narrow.
"""

import math
import re
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.support import models
from tests.support.block_sparse import joint_attention

CPU_GRID = 1, 5, 6


class Case(NamedTuple):
    model: torch.nn.Module
    inputs: dict
    grid: tuple
    before: tuple = ()
    text_lengths: tuple = ()

    @torch.no_grad()
    def run(self, **changes):
        return self.model(**self.inputs | changes, return_dict=False)[0]

    def gradients(self):
        """Of the attention layers' weights as one vector, for a loss that is the same each time."""
        out = self.model(**self.inputs, return_dict=False)[0].float()
        weights = [
            x for name, x in self.model.named_parameters() if re.search(r"to_[qkv]\.w", name)
        ]
        loss = (out * torch.arange(out.numel(), device=out.device).view_as(out).sin()).sum()
        return torch.cat(
            [x.flatten() for x in torch.autograd.grad(loss, weights, materialize_grads=True)]
        )

    def by_the_rule(self, setting, rule=joint_attention):
        with self.plain_attention(setting, rule):
            return self.run()

    def plain_attention(self, setting, rule=joint_attention):
        """Gives the stock model the attention over the video's sequence in plain PyTorch."""
        is_wan = "Wan" in type(self.model).__name__
        home = (
            "diffusers.models.transformers.transformer_wan"
            if is_wan
            else type(self.model).__module__
        )
        stock, video = sys.modules[home].dispatch_attention_fn, math.prod(self.grid)

        def attend(q, k, v, **options):
            if k.shape[1] < video:
                return stock(q, k, v, **options)
            out = torch.zeros_like(q)
            for i in range(len(q)):
                after = self.text_lengths[i : i + 1]
                real = slice(i, i + 1), slice(sum(self.before) + video + sum(after))
                out[real] = rule(q[real], k[real], v[real], self.grid, self.before, after, setting)
            return out

        return mock.patch(f"{home}.dispatch_attention_fn", attend)


def _sizes(device, narrow, real):
    return (CPU_GRID, narrow) if device == "cpu" else ((9, 10, 13), real)


def _normal(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def wan(device, name="WanTransformer3DModel", **changes):
    narrow = {"num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 64, "text_dim": 32}
    (t, h, w), config = _sizes(device, narrow, models.WAN_1_3B)
    model = models.transformer(name, device, **config | {"num_layers": 2} | changes)
    return Case(model, models.wan_inputs(model, 1, (t, 2 * h, 2 * w), text_tokens=7), (t, h, w))


def wan_vace(device):
    case = wan(device, "WanVACETransformer3DModel", vace_layers=[0])
    case.inputs["control_hidden_states"] = _normal(
        device, 1, 96, *case.inputs["hidden_states"].shape[2:]
    )
    return case


def hunyuan_video(device):
    narrow = {"num_attention_heads": 1, "mlp_ratio": 1, "text_embed_dim": 8, "text_embed_2_dim": 8}
    grid, config = _sizes(device, narrow, {})
    model = models.transformer("HunyuanVideo15Transformer3DModel", device, num_layers=2, **config)
    sizes, lengths = model.config, torch.tensor([[9], [4]], device=device)
    inputs = {
        "hidden_states": _normal(device, 2, sizes.in_channels, *grid),
        "timestep": torch.full([2], 500, dtype=torch.bfloat16, device=device),
        "encoder_hidden_states": _normal(device, 2, 12, sizes.text_embed_dim),
        "encoder_attention_mask": torch.arange(12, device=device) < lengths,
        "encoder_hidden_states_2": _normal(device, 2, 5, sizes.text_embed_2_dim),
        "encoder_attention_mask_2": (torch.arange(5, device=device) < 2).expand(2, 5),
        "image_embeds": _normal(device, 2, 3, sizes.image_embed_dim) * 0,
    }
    return Case(model, inputs, grid, text_lengths=(11, 6))


def minimax_h3(device, **changes):
    """The pipeline's order of rows: text, a keyframe, audio, and the video."""
    narrow = {"num_attention_heads": 3, "hidden_size": 32, "ffn_dim": 32, "text_dim": 8}
    narrow |= {"time_embed_hidden_dim": 16, "time_embed_dim": 16}
    (t, h, w), config = _sizes(device, narrow, {})
    model = models.transformer(
        "MiniMaxH3Transformer3DModel", device, num_layers=2, **config | changes
    )
    video = torch.cartesian_prod(
        7 + 5 / 3 * torch.arange(t), *(0.4 * torch.arange(n) for n in (h, w))
    )
    positions = torch.cat([torch.rand(8, 3), video[: h * w], torch.rand(10, 3), video])
    tags = torch.tensor([1, 0, 2, 0]).repeat_interleave(torch.tensor([8, h * w, 10, len(video)]))
    inputs = {"position_ids": positions.to(device), "token_tags": tags.to(device)}
    for tag, name in enumerate(("video", "text", "audio")):
        inputs[f"{name}_indices"] = (tags == tag).nonzero()[:, 0].to(device)
    inputs |= {
        "hidden_states": _normal(device, 1, (t + 1) * h * w, 4 * model.config.in_channels),
        "audio_hidden_states": _normal(device, 1, 10, model.config.audio_in_channels),
        "encoder_hidden_states": _normal(device, 1, 8, model.config.text_dim),
        "timestep": torch.tensor([0.9, 0.5], device=device),
        "timestep_indices": (inputs["token_tags"] == 0).long(),
    }
    return Case(model, inputs, (t, h, w), before=(8, h * w, 10))


CASES = {make.__name__: make for make in (wan, wan_vace, hunyuan_video, minimax_h3)}


def wan_vae(device, dtype, version):
    """On the CPU, it is narrow and has one stage fewer."""
    config = dict(models.WAN_2_2_VAE) if version == "2.2" else {}
    if device == "cpu":
        config |= {"base_dim": 24, "decoder_base_dim": 24, "num_res_blocks": 1}
        config |= {"dim_mult": [1, 2, 2], "temperal_downsample": [True, True]}
        config["scale_factor_spatial"] = 4 * config.get("patch_size", 1)
    return models.wan_vae(device, dtype, **config)


def sweep(names, quick):
    """`names` as a test's parameters, of which all but the quick ones are left to CI."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.exhaustive) for x in names]


def random_gates(case):
    attention = next(
        m for m in case.model.modules() if hasattr(m, "to_q") and getattr(m, "norm_q", None)
    )
    sizes, like = (attention.to_q.in_features, attention.to_q.out_features), attention.to_q.weight
    return [torch.nn.Linear(*sizes).to(like) for _ in range(case.model.config.num_layers)]
