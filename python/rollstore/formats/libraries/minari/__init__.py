"""Minari's datasets: `data/metadata.json` and episodes of T + 1 observations and infos, in HDF5, Arrow or Parquet."""

from rollstore.formats.libraries.minari.reader import read as read
from rollstore.formats.libraries.minari.reader import recognise as recognise
from rollstore.formats.libraries.minari.writer import own_files as own_files
from rollstore.formats.libraries.minari.writer import write as write
