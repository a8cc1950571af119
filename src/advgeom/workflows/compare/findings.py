"""What a comparison found, in plain words."""

from advgeom.report import words
from advgeom.report.findings import Finding
from advgeom.workflows.compare.result import ACCURACIES, Comparison
from advgeom.workflows.evaluation.verdict import Verdict


def findings(result: Comparison) -> dict[str, Finding]:
    """State the verdict on each model but the baseline, by name."""
    return {
        name: Finding(_claim(result, name), _detail(result, name), "distances") for name in result.differences
    }


def _claim(result: Comparison, name: str) -> str:
    baseline = result.models[0]
    above, below = map(words.listing, result.changes(name))
    doubted = [f"“{model}”" for model in (baseline, name) if not Verdict.of(result.checks[model]).trusted]
    pairs = (name, baseline), (baseline, name)
    handicaps = [f"“{one}” {how}" for one, other in pairs if (how := result.handicap(one, other))]
    trade = "harder to fool where it is right, but less" if above else "easier to fool, but more"
    return {
        "more robust": f"“{name}” is more robust than “{baseline}” in {above}.",
        "less robust": f"“{name}” is less robust than “{baseline}” in {below}.",
        "less accurate": f"“{name}” is less accurate than “{baseline}”, and not measurably harder to fool.",
        "trade-off": f"“{name}” is {trade} accurate than “{baseline}”.",
        "mixed": f"“{name}” is harder to fool than “{baseline}” in {above}, and easier in {below}.",
        "no measurable difference": (
            f"“{name}” shows no measurable difference in robustness from “{baseline}”."
        ),
        "unreliable": f"No verdict on “{name}”: the attacks on {words.listing(doubted)} cannot be trusted.",
        "unequal": f"No verdict on “{name}”, since {words.listing(handicaps)}.",
    }[result.verdict(name)]


def _detail(result: Comparison, name: str) -> str:
    row = result.differences[name]
    ratios = [f"{words.size(row[norm].value)} in {words.NORMS[norm]}" for norm in result.compared_norms]
    outcomes = zip(result.robustness.get(result.models[0], ()), result.robustness.get(name, ()), strict=True)
    robust = [
        f"{words.percent(after.robust.value)} against {words.percent(before.robust.value)} at {after.title}"
        for before, after in outcomes
    ]
    accuracies = []
    for key, title in ACCURACIES.items():
        if key in row:
            gain = row[key]
            change = f"{abs(100 * gain.value):.1f} points {'higher' if gain.value > 0 else 'lower'}"
            measurable = gain.low > 0 or gain.high < 0
            accuracies.append(f"its {title} is {change if measurable else 'not measurably different'}")
    return (
        f"Its minimal distances are the baseline's times {words.listing(ratios)}. "
        f"On {words.count(len(result.test_answers(name)), 'test input')}, {words.listing(accuracies)}."
    ) + (f" Its robust accuracy is {words.listing(robust)}." if robust else "")
