LIBRARIES = ("torch", "cutlass", "tilelang")
