"""Other libraries' files, in and out.

`containers` opens a file, whoever wrote it. A reader in `libraries` turns its content into a `Recording`, most often
by naming its columns for `steps.flat`. A writer takes steps or episodes from `steps.outgoing`. `registry` lists them.
"""

from rollstore.formats.converting import convert as convert
from rollstore.formats.exporting import export as export
