"""Stands for someone else's Triton library, which cannot even be imported without a GPU."""

import triton

assert triton.runtime.driver.active.get_current_target().backend == "cuda"
