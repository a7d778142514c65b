"""Fine-tunes a small Wan with random weights, by flow matching on one random video."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F

from jitkern.integrations.diffusers import enable_sparse_attention
from tests.support import video_models

TOPK = 6  # of 36 tiles


class LowRank(torch.nn.Module):
    """A LoRA adapter, which wraps its layer as PEFT's does."""

    def __init__(self, layer, rank=16):
        super().__init__()
        self.layer, self.down = layer, torch.nn.Linear(layer.in_features, rank, bias=False)
        self.up = torch.nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x):
        return self.layer(x) + F.linear(self.down(x), self.up)


def fine_tune(attention, lora, steps=50, device="cuda"):
    """The loss at each step. Only self-attention learns, so that all progress passes through it."""
    case = video_models.wan(device, num_attention_heads=4, ffn_dim=1024)
    model = case.model.float().requires_grad_(False)
    for block in model.blocks:
        for name in ("to_q", "to_k", "to_v"):
            layer = getattr(block.attn1, name)
            setattr(
                block.attn1, name, LowRank(layer).to(device) if lora else layer.requires_grad_()
            )
    optimiser = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad], 3e-3 if lora else 3e-4
    )
    video = case.inputs["hidden_states"].float()
    noise, losses = torch.randn_like(video), []
    inputs = case.inputs | {"hidden_states": (video + noise) / 2}
    patch = case.plain_attention(TOPK) if attention == "plain" else nullcontext()
    with enable_sparse_attention(model, topk=TOPK) if attention == "jitkern" else patch:
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16):
                loss = F.mse_loss(model(**inputs).sample.float(), noise - video)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
    return torch.stack(losses).cpu()
