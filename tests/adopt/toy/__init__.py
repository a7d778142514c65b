"""An ecosystem of host code, for a library whose `build` turns C into a shared library's bytes."""

LIBRARIES = ("toylib",)
