"""The stroke trial's plan, through real processes, against R on the rows that were analysed."""

import runpy

import polars as pl
import pytest

import wardfed
from harness import shared
from published import STROKE
from wardfed_deploy.simulation.run import simulate

# d <- read.csv("ist.csv", na.strings = "")[-c(11517, 11894, 13631), ], with the plan's levels.
# Each is the coefficient of aspirin and its error, from the plan's formula in glm(binomial), but:
#   splines           rms::rcs(AGE, c(50, 69, 78, 88)), from quantile(AGE, c(.05, .35, .65, .95))
#   within-countries  + COUNTRY
#   clustered         sandwich::vcovCL(fit, COUNTRY, type = "HC1")
#   hazard            coxph(... + strata(RCONSC, COUNTRY))
#   death-rate        glm(poisson), with sandwich::sandwich
ASPIRIN = {
    "unadjusted": (-0.0535831657, 0.0298117913),
    "primary": (-0.0767162191, 0.0333406694),
    "splines": (-0.0794181198, 0.033403402),
    "factorial": (-0.0519288904, 0.0421529924),
    "within-countries": (-0.0684587166, 0.0337224625),
    "clustered": (-0.0638421947, 0.0291759862),
    "with-history": (-0.0843291389, 0.0335480271),
    "over-80": (-0.0858207785, 0.0784872743),
    "hazard": (-0.0488746094, 0.0304716958),
    "death-rate": (-0.0565989141, 0.0332079668),
}
# mean, sd and quantile(x, 1:3 / 4)
DESCRIBED = {
    "AGE": (71.7150062, 11.6195894, 65, 73, 80),
    "RSBP": (160.16128, 27.6119423, 140, 160, 180),
    "RDELAY": (20.1219123, 12.4695341, 9, 19, 29),
}
# summary(survfit(Surv(TD, DIED) ~ RXASP, d), times = c(30, 90, 180))$surv
SURVIVAL = [0.868169741, 0.814137285, 0.776573265, 0.871947366, 0.820198212, 0.786636811]


@pytest.mark.long
def test_fifteen_analyses_of_the_stroke_trial_equal_rs_in_25_exchanges(tmp_path):
    sites, out = tmp_path / "sites", tmp_path / "out"
    runpy.run_path(str(STROKE / "split.py"))["split"](shared("data/stroke-trial/ist.csv"), sites)
    summary = simulate(sites / "federation.toml", STROKE / "paper.toml", sites, out, per_process=18)
    assert summary["converged"] and summary["exchanges"] <= 25
    assert summary["metrics"] == {"analyses": 15, "failed_analyses": 0}
    assert len({path.read_bytes() for path in out.glob("*/paper/report.html")}) == 1
    found = wardfed.load_results(out / "UK/paper").analyses

    def row(frame, columns, **where):
        return pytest.approx(frame.filter(**where).select(columns).row(0), abs=1e-5)

    for name, expected in ASPIRIN.items():
        assert expected == row(
            found[name].coefficients, ["estimate", "std_error"], term="RXASP=aspirin"
        )
    # lm(RSBP ~ AGE + SEX + RDELAY + RVISINF, d), with sandwich::sandwich
    age = row(found["pressure"].coefficients, ["estimate", "std_error"], term="AGE")
    assert age == (0.201843666, 0.0176829959)
    # anova(unadjusted, primary) and AIC(primary)
    assert found["primary"].tests["statistic"][-1] == pytest.approx(4289.96952, abs=1e-4)
    assert found["primary"].fit["aic"][0] == pytest.approx(21174.718, abs=1e-4)
    for name, expected in DESCRIBED.items():
        figures = ["mean", "sd", "q1", "median", "q3"]
        assert expected == row(found["table-1"].table, figures, column=name, group="all")
    curve = found["survival"].curve.filter(pl.col("time").is_in([30.0, 90.0, 180.0]))
    assert curve["estimate"].to_list() == pytest.approx(SURVIVAL, abs=0.002)
