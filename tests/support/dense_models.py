"""Models with dense attention, with the inputs of one step. Their blocks have their real width
unless they are `narrow`, and `tokens` is the grid of the video's or the image's."""

import torch

from tests.support import models
from tests.support.video_models import Case


def _case(model, inputs, tokens):
    """Shapes stand for normal data."""
    like = {"dtype": torch.bfloat16, "device": model.device}
    made = {k: torch.randn(x, **like) if type(x) is tuple else x for k, x in inputs.items()}
    return Case(model, {"timestep": torch.full([1], 0.5, **like), **made}, tokens)


def _prompt_mask(device, length):
    return (torch.arange(length, device=device) < length // 3)[None]


def wan(device, tokens=(21, 30, 52), text=512, narrow=False, **config):
    small = {"num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 64, "text_dim": 32}
    model = models.wan(device, **(small if narrow else models.WAN_1_3B) | config)
    t, h, w = tokens
    return Case(model, models.wan_inputs(model, 1, (t, 2 * h, 2 * w), text), tokens)


def flux(device, tokens=(1, 64, 64), text=512, narrow=False, **config):
    small = {"num_attention_heads": 1, "joint_attention_dim": 8} if narrow else {}
    config = {"num_single_layers": 2 * config.get("num_layers", 19), **small, **config}
    model = models.transformer("FluxTransformer2DModel", device, **config)
    places = torch.cartesian_prod(*(torch.arange(n, device=device) for n in tokens))
    inputs = {
        "hidden_states": (1, len(places), 64),
        "encoder_hidden_states": (1, text, model.config.joint_attention_dim),
        "pooled_projections": (1, 768),
        "img_ids": places,
        "txt_ids": places.new_zeros(text, 3),
    }
    return _case(model, inputs, tokens)


def qwen_image(device, tokens=(1, 83, 83), text=256, narrow=False, **config):
    small = {"num_attention_heads": 1, "joint_attention_dim": 8} if narrow else {}
    model = models.transformer("QwenImageTransformer2DModel", device, **small | config)
    inputs = {
        "hidden_states": (1, torch.Size(tokens).numel(), 64),
        "encoder_hidden_states": (1, text, model.config.joint_attention_dim),
        "encoder_hidden_states_mask": _prompt_mask(device, text),
        "img_shapes": [[tokens]],
    }
    return _case(model, inputs, tokens)


def cogvideox(device, tokens=(13, 30, 45), text=226, narrow=False, **config):
    """The 5B model, without its rotary tables, which its pipeline makes."""
    small = {"num_attention_heads": 1, "text_embed_dim": 8}
    sizes = small if narrow else {"num_attention_heads": 48, "num_layers": 42}
    config = {**sizes, "use_rotary_positional_embeddings": True, **config}
    model = models.transformer("CogVideoXTransformer3DModel", device, **config)
    t, h, w = tokens
    inputs = {
        "hidden_states": (1, t, 16, 2 * h, 2 * w),
        "encoder_hidden_states": (1, text, model.config.text_embed_dim),
    }
    return _case(model, inputs, tokens)


def hunyuan_video(device, tokens=(9, 34, 60), text=256, narrow=False, **config):
    small = {"num_attention_heads": 1, "text_embed_dim": 8, "num_refiner_layers": 1}
    config = {"num_single_layers": 2 * config.get("num_layers", 20), **config}
    model = models.transformer(
        "HunyuanVideoTransformer3DModel", device, **(small if narrow else {}) | config
    )
    t, h, w = tokens
    inputs = {
        "hidden_states": (1, 16, t, 2 * h, 2 * w),
        "encoder_hidden_states": (1, text, model.config.text_embed_dim),
        "encoder_attention_mask": _prompt_mask(device, text),
        "pooled_projections": (1, 768),
        "guidance": (1,),
    }
    return _case(model, inputs, tokens)


CASES = {make.__name__: make for make in (wan, flux, qwen_image, cogvideox, hunyuan_video)}
