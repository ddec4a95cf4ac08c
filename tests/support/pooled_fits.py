"""The independent answers: statsmodels and lifelines on the pooled rows."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
from lifelines import CoxPHFitter


def pool(frames):
    parts = [pd.DataFrame(f.to_dict(as_series=False)).assign(site=n) for n, f in frames.items()]
    return pd.concat(parts, ignore_index=True)


def design(rows, study):
    data, model = study.data, study.model
    parts = {name: {name: rows[name].astype(float)} for name in data.numeric}
    for name, levels in data.categorical.items():
        parts[name] = {f"{name}={level}": (rows[name] == level) * 1.0 for level in [*levels][1:]}
    x = pd.DataFrame({name: values for part in parts.values() for name, values in part.items()})
    for a, b in model.interactions:
        for first in parts[a]:
            for second in parts[b]:
                x[f"{first} × {second}"] = x[first] * x[second]
    if model.hospital_intercepts:
        sites = pd.get_dummies(rows["site"], dtype=float)
        return x.join(sites.rename(columns="(intercept of {})".format))
    return x if model.kind == "cox" else x.assign(**{"(intercept)": 1.0})


def fitted(rows, study):
    """`rows` must be complete, with levels and classes spelt as the study names them."""
    data, model, x = study.data, study.model, design(rows, study)
    y = rows[data.label]
    if data.classes:
        y = y.astype(str).map({name: place for place, name in enumerate(data.classes)})
    clustered = model.standard_errors == "clustered"
    if model.kind == "cox":
        table = x.assign(time=rows[data.time], event=y, site=rows["site"])
        table = table.assign(cluster=rows["site"]) if clustered else table
        options = {"strata": ["site"], "cluster_col": "cluster" if clustered else None}
        precise = {"precision": 1e-10, "r_precision": 1e-15}
        return CoxPHFitter().fit(table, "time", "event", fit_options=precise, **options)
    groups = {"groups": pd.factorize(rows["site"])[0]}
    errors = {"cov_type": "cluster", "cov_kwds": groups, "use_t": True} if clustered else {}
    if model.kind == "linear":
        return sm.OLS(y, x).fit(**errors)
    if model.kind == "poisson":
        exposure = rows[data.exposure] if data.exposure else None
        errors = errors if model.standard_errors else {"cov_type": "HC0"}
        return sm.GLM(y, x, sm.families.Poisson(), exposure=exposure).fit(tol=1e-12, **errors)
    if len(data.classes) == 2:
        return sm.GLM(y, x, sm.families.Binomial()).fit(tol=1e-12, **errors)
    return sm.MNLogit(y, x).fit(disp=0, **errors)


def gaps(coefficients, rows, study):
    """The largest differences from the pooled fit, in estimates and in standard errors."""
    fit = fitted(rows, study)
    is_cox = study.model.kind == "cox"
    estimates, errors = (fit.params_, fit.standard_errors_) if is_cox else (fit.params, fit.bse)
    if estimates.ndim == 2:
        estimates, errors = estimates.to_numpy(), errors.to_numpy()
        classes, terms = [*study.data.classes][1:], [*fit.params.index]
        keys = [
            (terms.index(t), classes.index(o)) for t, o in coefficients["term", "outcome"].rows()
        ]
    else:
        keys = coefficients["term"].to_list()
    assert study.model.hospital_intercepts or len(keys) == estimates.size
    apart = coefficients["estimate"].to_numpy() - [estimates[key] for key in keys]
    errors_apart = coefficients["std_error"].to_numpy() - [errors[key] for key in keys]
    # Hospital intercepts have no robust or clustered errors.
    if study.model.standard_errors == "clustered" or getattr(fit, "cov_type", "") == "HC0":
        errors_apart = errors_apart[~coefficients["term"].str.contains("intercept of").to_numpy()]
    return np.abs(apart).max(), np.abs(errors_apart).max()
