LIBRARIES = ("torch",)
ALSO = ("triton",)  # what adopting this adopts too
