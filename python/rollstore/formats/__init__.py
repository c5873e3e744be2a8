"""Other libraries' files, in and out.

A reader turns what `containers` opened into a `Recording`, most often by naming its columns for `flat`. A writer
takes steps or episodes from `outgoing`. `table` lists them all.
"""

from rollstore.formats.converting import convert as convert
from rollstore.formats.exporting import export as export
