"""The one error family. Each message says what came and what to do about it."""


class AdvgeomError(ValueError):
    """Input that advgeom cannot work with."""


class AdvgeomWarning(UserWarning):
    """Input that is valid but probably not what was meant."""


def cause(error: Exception) -> str:
    """The last line of another library's error, to quote in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
