"""What was imputed, how, and how much it adds to each coefficient's variance."""

from dataclasses import dataclass
from pathlib import Path

from wardfed_client.models.analysis import Supplement
from wardfed_client.models.imputation.model import Model
from wardfed_client.models.regression.estimates import Estimates
from wardfed_client.models.regression.pooling import Pooled
from wardfed_client.models.regression.report.coefficients import effect
from wardfed_client.results.formats import number, series
from wardfed_client.results.page import Section, Table
from wardfed_client.results.small_counts import ShownCounts
from wardfed_client.results.spreadsheet import write_lines
from wardfed_client.settings.analyses import BY_HOSPITAL

_NOISY = 0.15  # a Monte Carlo error, in standard errors
_LEFT_OUT = "Rows that lacked the outcome, or a value that cannot be imputed, were left out."


@dataclass(frozen=True)
class Record:
    model: Model
    turns: int
    drifts: bool


def supplement(
    record: Record | None, found: Estimates, folder: Path, counts: ShownCounts
) -> Supplement:
    if record is None or not isinstance(found, Pooled):
        return Supplement(
            methods=f"{_LEFT_OUT} No row that was analysed lacked a value, so none was imputed."
        )
    design, count, model = found.design, len(found.fits), record.model
    rows = [(row, found.rules[row.term, row.outcome]) for row in found.coefficients]
    lines = [
        {"term": row.term, "outcome": row.outcome, "missing_information": rule.missing}
        | {"df": rule.degrees, "monte_carlo_error": row.error * rule.noise}
        for row, rule in rows
    ]
    write_lines(folder / "imputation.csv", lines)
    cells = [
        [effect(design, row).name, number(rule.missing, 2), number(rule.noise, 2)]
        for row, rule in rows
    ]
    note = (
        "The fraction of missing information is the share of a coefficient's variance that is due "
        "to the gaps. Another set of imputations would move the coefficient by about its Monte "
        "Carlo error, here in standard errors. "
        "Counts by an imputed level are the first imputation's."
    )
    shares = [
        [design.data.title(each.column), f"{max(each.missing / model.rows, 0.01):.0%}"]
        for each in model.targets
    ]
    weights = design.spec.weights
    own = design.data.behind([*design.spec.columns, *(weights.columns if weights else ())])
    others = [design.data.title(each.column) for each in model.targets if each.column not in own]
    shared = (
        f"This model's own terms do not have {series(others)}: analyses of one outcome share their "
        "imputations."
    ) * bool(others)
    parts = [
        Table(["Imputed column", "Missing"], shares, shared, "imputed"),
        Table(["Coefficient", "Missing information", "Monte Carlo error"], cells, note),
    ]
    warnings = [
        f"The imputations had not settled after {record.turns} iterations, so these estimates may "
        "be biased. Take out a column that most patients lack, or that nearly follows from others."
    ] * record.drifts
    if (noise := max((rule.noise for row, rule in rows if row.source), default=0)) > _NOISY:
        warnings.append(
            f"With {count} imputations, chance moves an estimate by {noise:.2f} of its standard "
            "error. Raise data.imputations before you publish."
        )
    return Supplement(
        [Section("Imputation", parts)], warnings, f"{_methods(record, found)} {shared}".strip()
    )


def _methods(record: Record, found: Pooled) -> str:
    model, design, title = record.model, found.design, found.design.data.title
    targets = [
        title(each.column) + " (on the log scale)" * each.is_logged for each in model.targets
    ]
    terms = model.complete.spec.formula.terms
    predictors = [*dict.fromkeys(" × ".join(title(each.column) for each in t) for t in terms)]
    predictors += ["the hospital's Nelson-Aalen cumulative hazard and its logarithm"] * bool(
        model.survival
    )
    predictors += ["a shrunken intercept for each hospital"] * model.has_hospitals
    alone = " A patient's rows were imputed independently." * (design.patients < design.rows)
    if design.spec.weights and design.spec.weights.propensity:
        alone += (
            " The propensity model was fitted anew to these patients in each imputation, and "
            "balance is shown for the first."
        )
    if design.spec.validation:
        alone += (
            " Values were imputed before the folds were made, and from every patient's outcome. So "
            "validation is of a model whose inputs are all measured, and flatters one used with "
            "gaps. It refitted the first imputation and predicted all of them; its curves"
            + " and each hospital's figures" * (design.spec.validation == BY_HOSPITAL)
            + " are the first's."
        )
    last = " Figures of performance are averaged over the imputations." * (not design.spec.weights)
    return (
        f"{_LEFT_OUT} Missing values of {series(targets)} were taken to be missing at random, "
        f"and imputed {len(found.fits)} times by chained equations on the pooled rows (a Gibbs "
        f"sampler of {record.turns} iterations). In that order, each was modelled on those before "
        f"it and on {series(predictors)}: levels by logistic regression, and numbers by normal "
        f"linear regression. Derived columns were computed from the imputed values.{alone} The "
        f"fits were combined by Rubin's rules, and Wald tests by D1 (other tests by D2).{last}"
    )
