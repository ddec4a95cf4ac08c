"""Numbers as a paper prints them."""

from collections.abc import Sequence
from math import isfinite

from wardfed_client.settings.data import Data

NONE = "–"

NAMES = {
    "auc": "AUC",
    "c_index": "Concordance (c-index)",
    "auc_within_hospitals": "AUC, within hospitals",
    "c_index_within_hospitals": "Concordance, within hospitals",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "brier": "Brier score",
    "ranked_probability_score": "Ranked probability score",
    "log_loss": "Log loss",
    "observed_to_expected": "Observed ÷ expected",
    "loss": "Mean loss",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "r_squared": "R²",
    "concordance": "Concordance, within hospitals",
}


def number(value: float, digits: int = 3) -> str:
    if not isfinite(value):
        return NONE
    text = f"{value:,.0f}" if 10**digits - 1 <= abs(value) < 1e9 else f"{value:#.{digits}g}"
    return text.removesuffix(".").replace("-", "−")


def whole(count: float) -> str:
    return f"{count:,.0f}" if isfinite(count) else NONE


def level_name(data: Data, column: str, level: str) -> str:
    """A condition that a formula spells out, such as `status == 2`, is its own name."""
    title, shown = data.title(column), data.level_title(column, level)
    if title == data.derive.get(column) and data.scope[column].kind == "logical" and shown == level:
        return title if level == "TRUE" else f"not ({title})"
    return f"{title}={shown}"


def series(names: Sequence[str]) -> str:
    """With semicolons where a name has a comma, as "Age, years" does."""
    return ("; " if any("," in name for name in names) else ", ").join(names)


def with_interval(value: float, low: float, high: float, neutral: float) -> str:
    """Takes more digits where three would make a value or a bound look like no effect at all."""
    digits = 3
    while neutral and digits < 6 and any(_alike(v, neutral, digits) for v in (value, low, high)):
        digits += 1
    if not low <= high:
        return number(value, digits)
    return f"{number(value, digits)} ({number(low, digits)} to {number(high, digits)})"


def _alike(a: float, b: float, digits: int) -> bool:
    return number(a, digits) == number(b, digits)


def p_value(p: float) -> str:
    if not isfinite(p):
        return NONE
    return "<0.001" if p < 0.001 else f"{p:.3f}"
