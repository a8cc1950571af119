"""The one error family. Each message says what came and what to do about it."""


class AdvgeomError(ValueError):
    """Input that advgeom cannot work with."""


class AdvgeomWarning(UserWarning):
    """Input that is valid but probably not what was meant."""


class NearChanceWarning(AdvgeomWarning):
    """The accuracy is so low that the model and the data probably do not match."""


class UnreliableAttackWarning(AdvgeomWarning):
    """An attack met something that makes its results weak evidence of robustness."""


class InputShapeError(AdvgeomError):
    """The model fails on inputs of the given shape."""


def cause(error: Exception) -> str:
    """Return the last line of another library's error, to quote in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
