"""From a block map to lists of blocks."""

from jitkern.ops import map_to_index as map_to_index
