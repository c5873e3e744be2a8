"""The exceptions that are rollstore's own."""


class FormatError(ValueError):
    """A file is damaged, incomplete, too new, or not in the format that was expected."""


class NothingToSample(ValueError, TimeoutError):
    """No step had everything that the sampler needs before the timeout ended."""


class Fenced(RuntimeError):
    """A later attempt at this writer's share of a dataset has begun, so readers ignore what this one writes."""


_WRONG_FILES = {
    b"version https://git-lfs": "a Git LFS pointer: `git lfs pull` fetches the data",
    b"/annex/objects/": "a git-annex pointer: `git annex get` fetches the data",
    b"\x1f\x8b": "gzipped: unpack it first",
    b"<": "a web page, as a failed download leaves",
}


def wrong_file(head: bytes) -> str | None:
    """What a file that begins like this is, if it is one of those that people have in place of the one they meant."""
    return next((what for start, what in _WRONG_FILES.items() if head.startswith(start)), None if head else "empty")
