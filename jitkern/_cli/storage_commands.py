"""The commands that start from stored entries."""

from jitkern._cli import contents, prune, transfer

COMMANDS = (
    contents.ls,
    contents.verify,
    prune.prune,
    contents.clear,
    transfer.export,
    transfer.import_,
    transfer.push,
    transfer.pull,
)
