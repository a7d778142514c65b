"""On Hopper, SGLang takes another back end unless it can import this name."""

from jitkern.integrations._provided import refuse_calls

qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf_fake_impl = refuse_calls(
    "sageattention.sm90_compile"
)
