"""The one error family. Each message says what came and what to do about it."""


class AdvgeomError(ValueError):
    """Input that advgeom cannot work with."""


class AdvgeomWarning(UserWarning):
    """Input that is valid but probably not what was meant."""
