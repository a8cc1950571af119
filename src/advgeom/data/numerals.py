"""Reading numbers as spreadsheets write them, with decimal commas, thousands marks and TRUE or FALSE."""

import re
from collections.abc import Iterable

TRUTH_VALUES = {"true": "1", "false": "0"}
OTHER_THOUSANDS_MARKS = " '\N{RIGHT SINGLE QUOTATION MARK}"


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{thousands}{OTHER_THOUSANDS_MARKS}]\d{{3}})+"
    return re.compile(rf"[+-]?(?=[{decimal}]?\d)({grouped}|\d*)([{decimal}]\d*)?([eE][+-]?\d+)?")


PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}  # By decimal mark.


class UnreadableCellError(Exception):
    """A cell is no number, or could be either of two."""

    def __init__(self, cell: str, cure: str) -> None:
        super().__init__(cell, cure)
        self.cell = cell
        self.cure = cure


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number under either decimal mark."""
    return any(pattern.fullmatch(_tidy(cell)) for pattern in PATTERNS.values())


def is_word(cell: str) -> bool:
    """Tell whether a cell holds something other than a number or a truth value."""
    return bool(cell) and not is_number(cell) and cell.lower() not in TRUTH_VALUES


def parse_numbers(cells: Iterable[str], delimiter: str) -> dict[str, float]:
    """Give the value of each cell, under the one decimal mark that makes all of them numbers.

    If both marks do, as with `1.250` alone, a comma-separated table has decimal points. In any other
    table that is an `UnreadableCellError`, as is a cell that is no number.
    """
    texts = {cell: TRUTH_VALUES.get(cell.lower(), _tidy(cell)) for cell in cells}
    misfits = {
        mark: [cell for cell, text in texts.items() if not pattern.fullmatch(text)]
        for mark, pattern in PATTERNS.items()
    }
    mark = min(misfits, key=lambda mark: len(misfits[mark]))
    if misfits[mark]:
        cure = (
            "Write the plain number that the model takes, or remove the row or column. "
            "Columns of text, and missing values, are read only for an estimator."
        )
        raise UnreadableCellError(misfits[mark][0], cure)
    marked = [cell for cell in texts if "." in cell or "," in cell]
    if marked and delimiter != "," and not any(misfits.values()):
        cure = "That mark may be a decimal or a thousands mark. Save with commas."
        raise UnreadableCellError(marked[0], cure)
    plain = str.maketrans({**dict.fromkeys(".," + OTHER_THOUSANDS_MARKS), mark: "."})
    return {cell: float(text.translate(plain)) for cell, text in texts.items()}


def class_name(cell: str) -> str:
    """Spell a label as a class name: `3.0` becomes `3`, text stays, and a fraction becomes empty."""
    if re.fullmatch(r"[+-]?\d\.\d+[eE]\+0\d", cell) and float(cell).is_integer():  # From numpy.savetxt.
        return str(int(float(cell)))
    if whole := re.fullmatch(r"([+-]?\d+)([.,]0*)?", _tidy(cell)):
        return whole[1].removeprefix("+")
    return "" if is_number(cell) else " ".join(cell.split())


def _tidy(cell: str) -> str:
    """Replace typographic minus signs and spaces by plain ones."""
    return " ".join(cell.replace("\N{MINUS SIGN}", "-").split())
