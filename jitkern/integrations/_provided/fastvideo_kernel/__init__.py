"""jitkern's stand-in for fastvideo-kernel."""

from jitkern._base.environment import PACKAGES
from jitkern.integrations._provided import refuse_attributes, refuse_calls

from .block_sparse_attn import block_sparse_attn as block_sparse_attn
from .block_sparse_attn import block_sparse_attn_from_indices as block_sparse_attn_from_indices
from .ops import video_sparse_attn as video_sparse_attn
from .ops import video_sparse_attn_bshd as video_sparse_attn_bshd
from .vsa_utils import *  # noqa: F403

__version__ = PACKAGES["fastvideo_kernel"]
__getattr__ = refuse_attributes("fastvideo_kernel")

# FastVideo's trainer gives up on video sparse attention too if it cannot import these.
moba_attn_varlen = refuse_calls("fastvideo_kernel.moba_attn_varlen")
process_moba_input = refuse_calls("fastvideo_kernel.process_moba_input")
process_moba_output = refuse_calls("fastvideo_kernel.process_moba_output")
