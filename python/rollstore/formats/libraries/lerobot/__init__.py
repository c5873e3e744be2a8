"""LeRobot's datasets: versions 2 and 3 in, and version 3.0 out."""

from rollstore.formats.libraries.lerobot.reader import read, recognise
from rollstore.formats.libraries.lerobot.writer import write

__all__ = ["read", "recognise", "write"]
