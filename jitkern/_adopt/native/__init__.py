LIBRARIES = ("torch", "tvm_ffi")
