"""The exceptions that are rollstore's own."""


class FormatError(ValueError):
    """A file is damaged, incomplete, too new, or not in the format that was expected."""


class NothingToSample(ValueError, TimeoutError):
    """No step had all that the sampler was asked for before the timeout ended."""


class Fenced(RuntimeError):
    """A later attempt at this writer's share of a dataset has begun, so readers ignore what this one writes."""
