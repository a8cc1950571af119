"""A comparison's table of clean, robust and certified accuracy: as records for a CSV file, and in LaTeX."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from advgeom.report import words
from advgeom.report.intervals import Interval
from advgeom.report.latex import escape
from advgeom.workflows.compare.robustness import Robustness, share_of
from advgeom.workflows.evaluation.verdict import Verdict

if TYPE_CHECKING:
    from advgeom.workflows.compare.result import Comparison

NORMS = {"l0": r"\ell_0", "l1": r"\ell_1", "l2": r"\ell_2", "linf": r"\ell_\infty"}
PREAMBLE = "% Needs \\usepackage{booktabs}. Put \\input{table} into a table environment, beside your caption."
SHARE_COLUMNS = ("r@{\\ }", "l")  # a share and its interval, so that the shares line up
UNRELIABLE = "†"
WITHOUT_GRADIENTS = "*"
MARK_MEANINGS = {
    UNRELIABLE: "The check of the attacks failed, so the true robust accuracy may be much lower.",
    WITHOUT_GRADIENTS: "Attacked without gradients, so this figure is a looser upper bound.",
}


def records(result: "Comparison") -> list[dict[str, Any]]:
    """Return one record for each model and budget, or for each model if there is no budget."""
    attacks = attack_names(result)
    table = []
    for name in result.models:
        tested = result.test_answers(name)
        model = {
            "access": result.access(name),
            "check": Verdict.of(result.checks[name]).label,
            "test_inputs": len(tested),
            **_with_ends("test_accuracy", share_of(tested.correct)),
            "inputs": len(result),
            **_with_ends("clean_accuracy", share_of(result.predicted[name] == result.labels)),
        }
        for one in result.robustness.get(name, ()):
            budget = {"norm": one.norm, "budget": one.budget, "units": result.rules.units}
            table.append(
                {"model": name, **budget, **model, **_outcomes(one, attacks, has_single_pass(result))}
            )
        if not result.robustness:
            table.append({"model": name, **model})
    return table


def _outcomes(one: Robustness, attacks: Sequence[str], single_pass: bool) -> dict[str, Any]:
    return {
        **_with_ends("robust_accuracy", one.robust),
        **_with_ends("certified_accuracy", one.certified),
        **(_with_ends("single_pass_accuracy", in_one_pass(one)) if single_pass else {}),
        "attack_failed": share_of(one.failed).value,
        **{
            f"broken_by_{re.sub('[ -]', '_', attack.lower())}": one.broken.get(attack, 0.0)
            for attack in attacks
        },
    }


def _with_ends(name: str, share: Interval | None) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), share or (None,) * 3, strict=True))


def attack_names(result: "Comparison") -> list[str]:
    """List the attacks that broke any input, from the one that broke the most."""
    names = (name for rows in result.robustness.values() for one in rows for name in one.broken_by if name)
    return [name for name, _ in Counter(names).most_common()]


def in_one_pass(one: Robustness) -> Interval | None:
    """Return a stochastic model's expected accuracy in a single pass, under attack."""
    return None if one.single_pass is None else one.single_pass.single_pass


def has_single_pass(result: "Comparison") -> bool:
    """Tell whether any model is stochastic, so that the table needs a column for single passes."""
    return any(in_one_pass(one) for rows in result.robustness.values() for one in rows)


def marks(result: "Comparison", name: str) -> str:
    """Return the signs that stand beside a model's robust accuracy if it is in doubt."""
    unreliable = not Verdict.of(result.checks[name]).trusted
    return UNRELIABLE * unreliable + WITHOUT_GRADIENTS * (result.access(name) != "gradients")


def footnotes(result: "Comparison") -> list[str]:
    """Explain the signs that the table uses, and say if the models were not attacked alike."""
    used = "".join(marks(result, name) for name in result.robustness)
    explained = [f"{mark} {meaning}" for mark, meaning in MARK_MEANINGS.items() if mark in used]
    return [*explained, *result.caveats]


def by_budget(result: "Comparison") -> Iterator[dict[str, Robustness]]:
    """Yield every model's outcome, for one budget after another."""
    for outcomes in zip(*result.robustness.values(), strict=True):
        yield dict(zip(result.robustness, outcomes, strict=True))


def latex(result: "Comparison") -> str:
    """Write the accuracies, the shares that each attack broke, and a note on how to read them."""
    parts = [_accuracies(result), *([_broken(result)] if attack_names(result) else [])]
    notes = [
        "Accuracies are in percent, with exact 95% intervals in brackets.",
        *([f"Budgets are in {result.rules.unit_words}."] if result.rules.units != "raw" else []),
        *footnotes(result),
    ]
    note = f"\\footnotesize {escape(' '.join(notes))}"
    body = "\n\\par\\medskip\n".join([*parts, note])
    return f"{PREAMBLE}\n{{\\centering\\small\n{body}\\par}}\n"


def _accuracies(result: "Comparison") -> str:
    single_pass = has_single_pass(result)
    header = ["Clean"]
    if result.robustness:
        header += ["Robust", *(["One pass"] if single_pass else []), "Certified"]
    blocks = {}
    tested = {name: result.test_answers(name) for name in result.models}
    inputs = len(tested[result.models[0]])
    if inputs > len(result) or not result.robustness:
        rows = [[_name(name), _share(share_of(answers.correct))] for name, answers in tested.items()]
        blocks[f"No attack, {inputs:,} inputs"] = rows
    for outcomes in by_budget(result):
        blocks[_heading(outcomes)] = [
            [
                _name(name),
                _share(one.clean),
                _share(one.robust, marks(result, name)),
                *([_share(in_one_pass(one))] if single_pass else []),
                _share(one.certified),
            ]
            for name, one in outcomes.items()
        ]
    spanning = [f"\\multicolumn{{2}}{{c}}{{{title}}}" for title in header]
    return _tabular(["Model", *spanning], ["l", *SHARE_COLUMNS * len(header)], blocks.items())


def _broken(result: "Comparison") -> str:
    attacks = attack_names(result)
    stacked = ["\\shortstack[r]{" + "\\\\".join(map(escape, attack.split())) + "}" for attack in attacks]
    blocks = {
        _heading(outcomes): [
            [_name(name), *(_percent(one.broken.get(attack, 0)) for attack in attacks)]
            for name, one in outcomes.items()
        ]
        for outcomes in by_budget(result)
    }
    return _tabular(["Broken by (\\%)", *stacked], ["l", *"r" * len(attacks)], blocks.items())


def _tabular(
    header: Sequence[str], columns: Sequence[str], blocks: Iterable[tuple[str, list[list[str]]]]
) -> str:
    """Lay out blocks of rows, each under a heading that spans the table."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + " \\\\"

    lines = [f"\\begin{{tabular}}{{{''.join(columns)}}}", "\\toprule", line(header)]
    for heading, rows in blocks:
        title = f"\\multicolumn{{{len(columns)}}}{{l}}{{\\emph{{{heading}}}}}"
        lines += ["\\midrule", *map(line, [[title], *rows])]
    return "\n".join([*lines, "\\bottomrule", "\\end{tabular}"])


def _heading(outcomes: dict[str, Robustness]) -> str:
    one = next(iter(outcomes.values()))
    return f"${NORMS[one.norm]}$, $\\varepsilon = \\textup{{{one.budget_text}}}$, {len(one.correct):,} inputs"


def _name(name: str) -> str:
    """Escape a name. Its braces keep a leading * or [ from being read as part of the line break above."""
    return f"{{{escape(name)}}}"


def _share(share: Interval | None, signs: str = "") -> str:
    if share is None:
        return "-- &"
    raised = f"\\textsuperscript{{{escape(signs)}}}" if signs else ""
    return (
        f"{_percent(share.value)}{raised} & {{\\scriptsize [{_percent(share.low)}, {_percent(share.high)}]}}"
    )


def _percent(share: float) -> str:
    return f"{float(words.percent(share).removesuffix('%')):.1f}"
