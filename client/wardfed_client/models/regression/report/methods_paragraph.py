"""A methods paragraph that says what this study did, for a paper to start from."""

from collections.abc import Sequence
from importlib.metadata import version

from wardfed_client.models.regression.design import Design
from wardfed_client.program import Outcome
from wardfed_client.results.formats import level_name, series

_IMPUTED = (
    " That holds within each imputation: the combined errors add the variance between them, and "
    "use Student's t on Barnard and Rubin's degrees of freedom."
)


def methods_paragraph(
    design: Design, outcome: Outcome, further: Sequence[str], is_imputed: bool
) -> str:
    sentences = [_model(design), *_rows(design), *filter(None, further)]
    sentences += [_training(design, outcome), _errors(design) + _IMPUTED * is_imputed]
    if design.spec.holdout:
        sentences.append(
            f"Coefficients use every eligible row. Performance was measured on a random "
            f"{100 * design.spec.holdout:g}% of rows, with a second fit that did not see them."
        )
    elif design.spec.validation:
        sentences.append("Performance on the training rows is apparent, and so optimistic.")
    elif not design.spec.weights:
        sentences.append("Performance was measured on the training rows, so it is optimistic.")
    return " ".join(sentences)


def _model(design: Design) -> str:
    data, spec, title = design.data, design.spec, design.data.title
    terms = [" × ".join(title(each.column) for each in term) for term in spec.formula.terms]
    text = f"We fitted {design.family.description} on {series(terms) or 'no term'}"
    if offset := f"log({spec.exposure})" if spec.exposure else spec.formula.offset:
        text += f", with {offset} as an offset"
    text += ", with one intercept for each hospital." if design.own_intercepts else "."
    for spline, knots in spec.splines.items():
        at = "Harrell's quantiles, " * isinstance(spline.knots, int)
        text += (
            f" The effect of {title(spline.column)} was a restricted cubic spline with knots at "
            f"{at}{', '.join(f'{knot:.6g}' for knot in knots)}."
        )
    firsts = {column: spec.levels[column][0] for column in spec.features if column in spec.levels}
    if references := [level_name(data, c, level) for c, level in firsts.items()]:
        text += f" The reference was {series(references)}."
    if spec.l2 and not spec.l1:
        text += (
            f" The mean loss had an L2 penalty of {spec.l2:g}/2 times the sum of squared "
            "standardised slopes, so estimates are shrunk and their intervals are approximate. "
            "None is given where halving the penalty would raise the variance by a factor above √2."
        )
    return text


def _rows(design: Design) -> list[str]:
    tests = [
        f"{condition.column} {test.replace('_', ' ')} "
        + (", ".join(bound) if isinstance(bound, tuple) else f"{bound:.15g}")
        for condition in design.data.keep
        for test, bound in condition.tests.items()
    ]
    tests += filter(None, [design.spec.keep])
    sentences = [f"Rows were eligible with {' and '.join(tests)}."] if tests else []
    if design.data.missing == "drop":
        sentences.append("Rows with a missing value were left out (complete-case analysis).")
    return sentences


def _training(design: Design, outcome: Outcome) -> str:
    training = design.study.training
    how = "FedPD with each hospital's own curvature, which is Newton's method on the pooled rows"
    if training.by_gradient:
        how = "FedAvg" if training.algorithm == "fedavg" else "FedPD with gradient steps"
    tolerance = f" at a tolerance of {training.tolerance:g}"
    if design.spec.l1:
        how, tolerance = "the proximal Newton method on the pooled rows", ""
    ending = "converged in" if outcome.converged else "had not converged after"
    equally = " Hospitals had equal weight, whatever their size." * (training.weighting != "rows")
    return (
        f"The {design.rows:,} rows stayed at {design.clusters} hospitals, which exchanged "
        f"only encrypted sums (wardfed {version('wardfed')}). Training used {how}, and {ending} "
        f"{outcome.rounds} rounds{tolerance}.{equally}"
    )


def _errors(design: Design) -> str:
    if design.spec.l1:
        return "No standard errors, intervals or p-values are given, as none hold after selection."
    if design.is_clustered:
        return (
            "Standard errors are clustered by hospital, with 95% intervals and two-sided p-values "
            f"from Student's t on {design.clusters - 1} degrees of freedom."
        )
    if design.is_by_patient:
        return (
            f"The rows were of {design.patients:,} patients, so standard errors are clustered by "
            "patient (the sandwich estimator), with 95% intervals and two-sided p-values."
        )
    source = "Student's t" if design.family.label_is_amount else "the normal distribution (Wald)"
    if design.spec.formula.random_intercepts and not design.spec.is_restricted:
        source += " for terms that varied within hospitals"
    if design.is_sandwich:
        return (
            "Standard errors are robust (the sandwich estimator, HC0), with 95% intervals and "
            f"two-sided p-values from {source}."
        )
    if design.study.training.weighting == "uniform":
        return "Under equal weights only robust or clustered errors are valid, so none are given."
    return (
        f"Standard errors come from {design.family.information}, with 95% intervals and "
        f"two-sided p-values from {source}."
    )
