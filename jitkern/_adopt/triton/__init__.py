LIBRARIES = ("triton",)
