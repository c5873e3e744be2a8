"""Naming the source of an error."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from rollstore.errors import FormatError


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Report whatever goes wrong in reading as a FormatError that names the source."""
    try:
        yield
    except FormatError as error:
        text = str(error)
        raise FormatError(f"{source}{text[2:]}" if text.startswith("it ") else f"{source}: {text}") from None
    except (ImportError, MemoryError, PermissionError, Warning):
        raise
    except Exception as error:  # zipfile, zlib, NumPy, h5py, Arrow and Pillow each have their own ways to fail.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise FormatError(f"{source} is damaged or malformed ({type(error).__name__}: {error})") from error
