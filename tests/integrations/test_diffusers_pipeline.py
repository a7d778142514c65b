from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from jitkern import ops
from jitkern.integrations.diffusers import _attention, enable_pipeline, enable_wan_vae
from tests.support import dense_models, models, video_models
from tests.support.manual import EXAMPLES
from tests.support.models import relative_error

WEIGHTS = "diffusion_pytorch_model.safetensors"


def pipeline_of(**components):
    scheduler = SimpleNamespace(timesteps=range(10))
    return SimpleNamespace(components={"tokenizer": None, **components}, scheduler=scheduler)


def add_gates(case, folder, block="blocks.{}"):
    weights = load_file(folder / WEIGHTS)
    for i, gate in enumerate(video_models.random_gates(case)):
        named = gate.cpu().state_dict().items()
        weights |= {f"{block.format(i)}.to_gate_compress.{name}": x for name, x in named}
    save_file({name: x.clone() for name, x in weights.items()}, folder / "new")
    (folder / "new").replace(folder / WEIGHTS)


def trained_sparse(case, folder, **where):
    case.model.save_pretrained(folder)
    add_gates(case, folder, **where)
    model = type(case.model).from_pretrained(folder, dtype=torch.bfloat16)
    return case._replace(model=model)


def ran(patch, component):
    rows = [row for row in patch.report().rows if row.component == component]
    return {row.part: row for row in rows}


def state(*modules):
    return [
        (type(x), sorted(vars(x)), len(x._forward_hooks), len(x._forward_pre_hooks))
        for module in modules
        for x in module.modules()
    ]


@pytest.fixture
def sparse_calls(monkeypatch):
    """The settings of each call of sparse or routed attention, which do no work."""
    calls = []

    def routed(q, k, v, layout, threshold, precision):
        calls.append({"threshold": threshold, "precision": precision})
        return v

    def top_k(q, k, v, **settings):
        calls.append(settings)
        return v

    monkeypatch.setattr(_attention, "routed_video_attention", routed)
    monkeypatch.setattr(ops, "joint_video_sparse_attn", top_k)
    return calls


def test_a_dense_checkpoint_stays_dense_and_gets_its_bits_back(device):
    case, vae = video_models.wan(device), video_models.wan_vae(device, torch.float32, "2.1")
    latent = torch.randn(1, 16, 2, 1, 2, device=device)
    stock, before = (case.run(), vae.decode(latent).sample), state(case.model, vae)
    pipeline = pipeline_of(transformer=case.model, vae=vae, encoder=torch.nn.Linear(1, 1))
    with enable_pipeline(pipeline) as patch:
        assert "has not run" in str(patch.report())
        for ours, theirs in zip((case.run(), vae.decode(latent).sample), stock, strict=True):
            assert 0 < relative_error(ours, theirs) < models.WAN_TOLERANCE
    assert state(case.model, vae) == before
    assert all(map(torch.equal, (case.run(), vae.decode(latent).sample), stock))

    calls = {part: row.calls for part, row in ran(patch, "transformer").items()}
    assert calls.pop("attention") in (2, 4), "PyTorch may take cross-attention alone"
    assert calls == {"wan_residual_norm": 8, "wan_norm_rope": 4, "GELU in the MLP": 2}
    assert ran(patch, "vae").keys() == {"wan_vae_conv", "wan_vae_conv_input"}
    text = str(patch.report())
    assert (
        "not hopper: it takes 3 x 3 pixels with no stride" in text and "encoder: left alone" in text
    )


@pytest.mark.parametrize(("accuracy", "precision"), [("Full", "16bit"), ("routed", "8bit")])
def test_each_expert_gets_the_attention_of_its_own_training(
    tmp_path, sparse_calls, accuracy, precision
):
    case = video_models.wan("cpu")
    first, second = (trained_sparse(case, tmp_path / name) for name in "ab")
    pipeline = pipeline_of(transformer=first.model, transformer_2=second.model)
    with enable_pipeline(pipeline, accuracy=accuracy) as patch:
        for case, folder in ((first, "a"), (second, "b")):
            saved = load_file(tmp_path / folder / WEIGHTS)["blocks.1.to_gate_compress.weight"]
            assert torch.equal(case.model.blocks[1].attn1.to_gate_compress.weight, saved)
        # 400 tokens fill 6.25 tiles, and lie in 25.
        second.run(hidden_states=torch.zeros(1, 16, 1, 40, 40).bfloat16())
    assert [(x["topk"], x["precision"]) for x in sparse_calls] == [(2, precision)] * 2
    assert not ran(patch, "transformer") and ran(patch, "transformer_2")


def test_minimax_gets_its_familys_sparsity_or_the_given_one(tmp_path, sparse_calls):
    case = video_models.minimax_h3("cpu")
    case = trained_sparse(case, tmp_path, block="transformer_blocks.{}.attn")
    for given in ({}, {"sparsity": 0.5}, {"gates": False}):
        with enable_pipeline(pipeline_of(transformer=case.model), **given):
            case.run()
    assert [x["sparsity"] for x in sparse_calls] == [0.9, 0.9, 0.5, 0.5]


def test_routing_spares_the_first_steps_and_the_first_layer(sparse_calls):
    case, counts = video_models.wan("cpu"), []
    with enable_pipeline(pipeline_of(transformer=case.model), accuracy="routed"):
        for step in range(4):
            with case.model.cache_context("cond", step_index=step):
                case.run()
            counts.append(len(sparse_calls))
    assert counts == [0, 0, 1, 2] and sparse_calls[0] == {"threshold": 1, "precision": "8bit"}


def test_an_unknown_model_gets_dense_attention_unless_it_has_a_back_end():
    case = dense_models.cogvideox("cpu", (1, 2, 2), 4, narrow=True, num_layers=1)
    chosen = dense_models.flux("cpu", (1, 2, 2), 4, narrow=True, num_layers=1).model
    for processor in chosen.attn_processors.values():
        processor._attention_backend = "_native_math"
    pipeline = pipeline_of(transformer=torch.compile(case.model), other=chosen)
    with enable_pipeline(pipeline, accuracy="routed") as patch:
        case.run()
    assert ran(patch, "transformer")["attention"][2:] == (
        "torch",
        1,
        "not jitkern: it takes tensors on one CUDA device",
    )
    assert "not routed" in patch.report().patches["transformer"]
    assert "_native_math" in patch.report().patches["other"]


def test_the_ltx2_decoder_gets_both_of_its_patches():
    with torch.device("meta"):
        decoder = diffusers.LTX2VideoDiffusionDecoderModel()
    before = state(decoder)
    with enable_pipeline(pipeline_of(diffusion_decoder=decoder)):
        assert "FusedSwiGLU" in str(state(decoder))
        assert "NeighborhoodProcessor" in str(decoder.attn_processors)
    assert state(decoder) == before


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_report_says_why_a_fusion_did_not_run(is_compiled):
    case = video_models.wan("cpu", num_layers=1)
    patch = enable_pipeline(pipeline_of(transformer=case.model))
    if is_compiled:
        torch.compiler.reset()
        case.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    case.run()
    for part in ("norms and residuals", "QK norm and RoPE"):
        row = ran(patch, "transformer")[part]
        assert row.implementation == "diffusers" and "on a CUDA device" in row.reason
    assert "on one CUDA device" in ran(patch, "transformer")["attention"].reason


def test_a_refusal_changes_nothing():
    model, vae = video_models.wan("cpu").model, video_models.wan_vae("cpu", torch.float32, "2.1")
    pipeline = pipeline_of(transformer=model, vae=vae)
    with enable_wan_vae(vae):
        before = state(model, vae)
        with pytest.raises(ValueError, match="already has the VAE's kernels"):
            enable_pipeline(pipeline)
        assert state(model, vae) == before
    with enable_pipeline(pipeline), pytest.raises(ValueError, match="already has a pipeline's"):
        enable_pipeline(pipeline)
    with pytest.raises(ValueError, match="or 'routed', not 'fast'"):
        enable_pipeline(pipeline, accuracy="fast")
    with pytest.raises(TypeError, match="a diffusers pipeline, not WanTransformer3DModel"):
        enable_pipeline(model)
    with pytest.raises(ValueError, match="sparsity was given"):
        enable_pipeline(pipeline_of(vae=vae), sparsity=0.5)
    with pytest.raises(TypeError, match="no patch takes"):
        enable_pipeline(pipeline_of(encoder=torch.nn.Linear(1, 1)))


def tiny_fastwan(folder):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    words = Tokenizer(WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    sizes = {"vocab_size": 2, "d_model": 32, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    case = video_models.wan("cpu", num_layers=1, num_attention_heads=1)
    vae = models.wan_vae("cpu", torch.float32, base_dim=8, num_res_blocks=1)
    others = UMT5EncoderModel(UMT5Config(**sizes)), vae, diffusers.UniPCMultistepScheduler()
    diffusers.WanPipeline(tokenizer, *others, case.model).save_pretrained(folder)
    add_gates(case, folder / "transformer")


@pytest.mark.exhaustive
def test_the_manuals_script_makes_a_video_file(device, tmp_path, monkeypatch, capsys):
    """The one in docs/diffusers.md, on a tiny checkpoint."""
    import imageio_ffmpeg  # noqa: F401 (so that the test is skipped without it)

    tiny_fastwan(tmp_path / "tiny")
    size = (1, 16, 16) if device == "cpu" else (9, 96, 128)
    script = EXAMPLES["fastwan.py"].text
    for real, small in {
        "FastVideo/FastWan2.1-T2V-1.3B-Diffusers": "tiny",
        "num_frames=81, height=480, width=832": "num_frames={}, height={}, width={}".format(*size),
        '"cuda"': repr(device),
    }.items():
        assert real in script
        script = script.replace(real, small)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # which transformers would download
    exec(script, scope := {})
    assert scope["video"].shape == (*size, 3) and scope["video"].std() > 0
    assert b"ftyp" in (tmp_path / "cat.mp4").read_bytes()[:16]
    report = capsys.readouterr().out
    assert "joint_video_sparse_attn" in report and "wan_vae_conv_input" in report
    assert " diffusers " not in report
