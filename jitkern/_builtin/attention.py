"""What every attention kernel takes."""

DTYPES = ("bfloat16", "float16")
DIMS = (64, 128)
BLOCK_SIZES = (64, 128, 256)
