"""The commands that start from kernels."""

from jitkern._cli import contents, warm

COMMANDS = (warm.warm, contents.ops)
