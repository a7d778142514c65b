"""The commands that start from kernels."""

from jitkern._cli import contents, doctor, explain, warm

COMMANDS = (warm.warm, contents.ops, explain.explain, doctor.doctor)
