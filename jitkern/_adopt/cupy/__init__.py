# The first of its modules, since a later one makes a folder in the home directory.
LIBRARIES = ("cupy._environment",)
