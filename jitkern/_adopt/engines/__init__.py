LIBRARIES = ("vllm", "sglang")
ALSO = ("inductor", "triton")  # what adopting this adopts too
