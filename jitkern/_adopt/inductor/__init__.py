LIBRARIES = ("torch",)
