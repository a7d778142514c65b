"""What `importlib.metadata` says of a stand-in."""

from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from jitkern._base.environment import PACKAGES


class StandIn(Distribution):
    def __init__(self, package: str) -> None:
        self.package = package

    def read_text(self, filename: str) -> str | None:
        text = f"Name: {self.package}\nVersion: {PACKAGES[self.package]}\nSummary: From jitkern\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent.joinpath(path)
