"""Writing any text so that plain LaTeX, with no package, prints it as text."""

import re
import unicodedata

SYMBOLS = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": "{`}",  # "!`" and "?`" are ligatures
    "∞": r"$\infty$",
    "“": "``",
    "”": "''",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "æ": r"\ae{}",
    "λ": r"$\lambda$",  # Unicode spells it "lamda"
}
GREEK = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"  # the letters for which LaTeX has a command of Unicode's name
ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def escape(text: str) -> str:
    r"""Escape a text for LaTeX. A letter that its default fonts lack is given by its code point.

    Examples
    --------
    >>> print(escape("net_2 (β = 6) & co"))
    net\_2 ($\beta$ = 6) \& co
    """
    letters = unicodedata.normalize("NFKC", " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", "".join(map(_letter, letters)))


def _letter(letter: str) -> str:
    if letter in SYMBOLS:
        return SYMBOLS[letter]
    if letter.isascii() and letter.isprintable():
        return letter
    if letter in GREEK:
        name = unicodedata.name(letter).split()[-1]
        return f"$\\{name.lower() if letter.islower() else name.capitalize()}$"
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{base}}}"
    return f"[U+{ord(letter):04X}]"
