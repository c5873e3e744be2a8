"""Showing text that came from a file, so that a terminal does not take it for commands."""

import re

# Controls, what ends a line or changes the direction of writing, and the stand-ins for bytes that are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line, in which those characters are spelled as Python escapes them."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
