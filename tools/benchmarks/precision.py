"""The error of 16-bit and 8-bit attention: in a vision transformer's layers and outputs, and on
hard data."""

import argparse
from functools import partial
from unittest import mock

import attention as dense
import block_sparse_peers as peers
import pytest
import torch
from matplotlib import cbook
from PIL import Image
from timing import portable, print_machine

from jitkern import ops
from tests.support.attention import at_any_length  # block_sparse_peers puts it on the path

MODEL, BLOCK = "facebook/dinov2-small", 64
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sparse(q, k, v, precision):
    sizes = torch.full([k.shape[2] // BLOCK], BLOCK, device="cuda")
    everything = torch.ones(q.shape[2] // BLOCK, len(sizes), dtype=torch.bool, device="cuda")
    return ops.block_sparse_attn(q, k, v, everything, sizes, precision=precision)[0]


def cudnn_fp8(q, k, v):
    """It takes only heads of 128, so smaller ones are padded with zeros."""
    from cudnn.block_sparse_attention import BSA

    dim, blocks = q.shape[-1], k.shape[2] // BLOCK
    lists = torch.arange(blocks, dtype=torch.int32, device="cuda")
    lists = lists.repeat(*q.shape[:2], q.shape[2] // BLOCK, 1)
    padded = (torch.nn.functional.pad(x, (0, 128 - dim)).contiguous() for x in (q, k, v))
    result = BSA.block_sparse_attention_fp8_forward(*padded, lists, blocks, softmax_scale=dim**-0.5)
    return result["o_tensor"][..., :dim]


def load(name, patches=64):
    """The model, and Matplotlib's sample photograph."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, attn_implementation="sdpa").float().cuda()
    side = patches * model.config.patch_size
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = Image.open(file).resize((side, side))
    pixels = torch.frombuffer(bytearray(photograph.tobytes()), dtype=torch.uint8) / 255
    pixels = (pixels.view(side, side, 3) - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return model, pixels.permute(2, 0, 1)[None].cuda()


def with_attention(attend):
    return mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=attend)


def activations(model, pixels):
    """Each layer's Q, K and V for the patches."""
    with with_attention(dense.sdpa) as spy:
        model(pixels)
    for layer, call in enumerate(spy.call_args_list, 1):
        yield f"layer {layer}", [x[:, :, x.shape[2] % BLOCK :] for x in call.args[:3]]


def hard_data():
    def normal(keys=4096):
        return [torch.randn(1, 6, tokens, 128, device="cuda") for tokens in (512, keys, keys)]

    yield "normal", normal()
    q, k, v = normal()
    yield "K offset by 50 sigma", (q, k + 50 * torch.randn_like(k[:, :, :1]), v)
    gains = torch.ones(128, device="cuda")
    gains[::32] = 20
    yield "4 channels of V x 20", (q, k, v * gains)
    yield "4 channels of K x 20", (q, k * gains, v)
    yield "those of K x 20, of Q / 20", (q / gains, k * gains, v)
    yield "those of Q x 20, of K / 20", (q * gains, k / gains, v)
    yield "4 channels of Q x 20", (q * gains, k, v)
    yield "logits x 4", (4 * q, k, v)
    q, k, v = normal(2**20)
    yield "rows of 1,048,576 keys", (q, k, v)
    yield "the same, V offset by 1", (q, k, v + 1)


def reference(q, k, v):
    heads = zip(*(x[0].float() for x in (q, k, v)), strict=True)
    return torch.stack([(q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v for q, k, v in heads])


def contenders(q, k, v):
    found = dense.ours(q, k, v)
    found["sparse 8bit"] = partial(sparse, q, k, v, "8bit")
    found["portable"] = portable(found["sparse 8bit"])
    bshd, options = [x.transpose(1, 2) for x in (q, k, v)], {"precision": "8bit"}
    found["routed"] = lambda: ops.routed_attention(
        *bshd, threshold=-torch.inf, **options
    ).transpose(1, 2)
    found |= {name: run for name, run in dense.peers(q, k, v, None).items() if name != "cuDNN"}
    if peers.CUDNN in peers.installed():
        found["cuDNN FP8"] = partial(cudnn_fp8, q, k, v)
    return found


def layers(cases):
    for number, (title, tensors) in enumerate(cases):
        qkv = [x.bfloat16() for x in tensors]
        exact, runs = reference(*qkv), contenders(*qkv)
        if number == 0:
            print(f"{'Relative L2 error':28}", *(f"{name:>13}" for name in runs))
        errors = [(run()[0] - exact).norm() / exact.norm() for run in runs.values()]
        print(f"{title:28}", *(f"{error:13.4f}" for error in errors))


def outputs(model, pixels):
    """The whole model, with only its attention changed, and then all in bf16 as people run it."""
    exact = model(pixels).last_hidden_state[0]
    sample = dense.inputs(1, 1, 64, 64)

    def report(title):
        found = model(pixels.to(model.dtype)).last_hidden_state[0].float()
        cosines = torch.cosine_similarity(found, exact, dim=1)
        own = (torch.cdist(found, exact).argmin(1).cpu() == torch.arange(len(found))).float().mean()
        figures = (found - exact).norm() / exact.norm(), cosines[0], cosines.min(), own
        print(f"{title:28}", *(f"{figure:13.5f}" for figure in figures))

    print(
        f"{'The last features':28}", "error, cosine of the class token, least cosine, own nearest"
    )
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        for name in (*dense.ours(*sample), *dense.peers(*sample, None)):

            def attend(*qkv, name=name, **unused):
                narrow = [x.bfloat16() for x in qkv[:3]]
                return (dense.ours(*narrow) | dense.peers(*narrow, None))[name]().to(qkv[0].dtype)

            with with_attention(attend):
                report(f"{name}, {str(dtype).removeprefix('torch.')}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    options = parser.parse_args()
    torch.manual_seed(0)
    print_machine()
    at_any_length(pytest.MonkeyPatch())  # these are too short for 8 bits to pay
    layers(hard_data())
    model, pixels = load(options.model)
    layers(activations(model, pixels))
    outputs(model, pixels)


if __name__ == "__main__":
    main()
