"""One axis of a neighbourhood, and the rule for what a query sees along it."""

from typing import NamedTuple

from jitkern._builtin.common import ceil_div


class Axis(NamedTuple):
    """With dilation d an axis falls into d lines that never meet. Positions count along one."""

    length: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    causal: bool = False

    @property
    def line(self) -> int:
        """The length of the longest line."""
        return ceil_div(self.length, self.dilation)

    @property
    def is_whole(self) -> bool:
        """Whether every query sees all of it."""
        return self.window == self.length and not self.causal

    def tiles(self, side: int) -> int:
        return self.dilation * ceil_div(self.line, side)

    def seen(self, query: int) -> tuple[int, int]:
        """The first key that a query of the longest line sees, and the end of them."""
        start, line = query - query % self.stride, self.line
        if self.causal:
            return max(min(start + self.stride, line) - self.window, 0), query + 1
        first = max(min(start + self.stride // 2 - self.window // 2, line - self.window), 0)
        return first, first + self.window


Axes = tuple[Axis, Axis, Axis]
