"""OpenRL's two pickles: `GenDataWrapper` arranges steps by episode, `GenDataWrapper_v1` by vector step."""

from rollstore.formats.libraries.openrl.reader import read as read
from rollstore.formats.libraries.openrl.reader import read_v1 as read_v1
from rollstore.formats.libraries.openrl.reader import recognise as recognise
from rollstore.formats.libraries.openrl.reader import recognise_v1 as recognise_v1
from rollstore.formats.libraries.openrl.writer import write as write
from rollstore.formats.libraries.openrl.writer import write_v1 as write_v1
