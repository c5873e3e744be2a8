"""LeRobot's datasets: versions 2 and 3 in, and version 3.0 out."""

from rollstore.formats.libraries.lerobot.reader import read, recognise
from rollstore.formats.libraries.lerobot.writer import own_files, write

__all__ = ["own_files", "read", "recognise", "write"]
