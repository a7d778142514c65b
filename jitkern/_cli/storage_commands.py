"""The commands that start from stored entries."""

from jitkern._cli import contents

COMMANDS = (contents.ls, contents.verify, contents.clear)
