"""A methods paragraph that says what this study did, for a paper to start from."""

from importlib.metadata import version

from wardfed_client.models.regression.design import Design
from wardfed_client.program import Outcome


def methods_paragraph(plan: Design, outcome: Outcome) -> str:
    sentences = [_model(plan), *_rows(plan), _training(plan, outcome), _errors(plan)]
    if plan.data.holdout:
        sentences.append(
            f"Coefficients use every eligible row. Performance was measured on a random "
            f"{100 * plan.data.holdout:g}% of rows, with a second fit that did not see them."
        )
    else:
        sentences.append("Performance was measured on the training rows, so it is optimistic.")
    return " ".join(sentences)


def _model(plan: Design) -> str:
    data, model = plan.data, plan.model
    reference, *others = data.classes or ("",)
    exposure = f", with log({data.exposure}) as an offset," if data.exposure else ""
    text = {
        "linear": f"a linear regression of {data.label}",
        "logistic": f"a {'multinomial ' * (len(others) > 1)}logistic regression of {data.label} "
        f"({', '.join(others)} against {reference})",
        "poisson": f"a Poisson regression of {data.label}{exposure}",
        "cox": f"a Cox model, stratified by hospital and with Efron's rule for ties, of the time "
        f"{data.time} to {data.label}={''.join(others)}",
    }[model.kind]
    terms = [*data.features, *(f"{a} × {b}" for a, b in model.interactions)]
    text = f"We fitted {text} on {', '.join(terms)}"
    text += ", with one intercept for each hospital." if model.hospital_intercepts else "."
    if references := [f"{c}={next(iter(levels))}" for c, levels in data.categorical.items()]:
        text += f" Reference levels were {', '.join(references)}."
    if model.l2:
        text += (
            f" The mean loss had an L2 penalty of {model.l2:g}/2 times the sum of squared "
            "standardised slopes, so estimates are shrunk and their intervals are approximate."
        )
    return text


def _rows(plan: Design) -> list[str]:
    tests = [
        f"{condition.column} {test.replace('_', ' ')} "
        + (", ".join(bound) if isinstance(bound, tuple) else f"{bound:.15g}")
        for condition in plan.data.keep
        for test, bound in condition.tests.items()
    ]
    sentences = [f"Rows were eligible with {' and '.join(tests)}."] if tests else []
    if plan.data.missing == "drop":
        sentences.append("Rows with a missing value were left out (complete-case analysis).")
    return sentences


def _training(plan: Design, outcome: Outcome) -> str:
    training = plan.study.training
    how = "FedPD with each hospital's own curvature, which is Newton's method on the pooled rows"
    if training.by_gradient:
        how = "FedAvg" if training.algorithm == "fedavg" else "FedPD with gradient steps"
    ending = "converged in" if outcome.converged else "had not converged after"
    equally = " Hospitals had equal weight, whatever their size." * (training.weighting != "rows")
    return (
        f"The {plan.rows:,} rows stayed at {len(outcome.hospitals)} hospitals, which exchanged "
        f"only encrypted sums (wardfed {version('wardfed')}). Training used {how}, and {ending} "
        f"{outcome.rounds} rounds at a tolerance of {training.tolerance:g}.{equally}"
    )


def _errors(plan: Design) -> str:
    if plan.is_clustered:
        return (
            "Standard errors are clustered by hospital, with 95% intervals and two-sided p-values "
            f"from Student's t on {len(plan.hospitals) - 1} degrees of freedom."
        )
    if plan.is_by_patient:
        return (
            f"The rows were of {plan.patients:,} patients, so standard errors are clustered by "
            "patient (the sandwich estimator), with 95% intervals and two-sided p-values."
        )
    if plan.study.training.weighting == "uniform":
        return "Under equal weights only clustered standard errors are valid, so none are given."
    source = "Student's t" if plan.model.kind == "linear" else "the normal distribution (Wald)"
    return (
        "Standard errors come from the observed information, with 95% intervals and two-sided "
        f"p-values from {source}."
    )
