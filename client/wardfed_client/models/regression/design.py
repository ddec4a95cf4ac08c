"""What every hospital knows once the set-up sum is open, and how its rows become a sample."""

from dataclasses import dataclass
from math import inf, log

import numpy as np

from wardfed_client.algorithms.blocks import Blocks
from wardfed_client.data import repeats
from wardfed_client.data.tables.rows import Rows
from wardfed_client.models.regression.families.cox import with_near_ties_joined
from wardfed_client.models.regression.families.glm import Family, Sample
from wardfed_client.models.regression.summary import Scaling, level_counts
from wardfed_client.models.regression.terms import Term, outputs_of
from wardfed_client.settings.sections import Data, Model
from wardfed_client.settings.study import Study
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Plan:
    study: Study
    data: Data
    terms: tuple[Term, ...]
    scaling: Scaling
    first: Blocks
    latest: Blocks
    hospitals: tuple[str, ...]

    @property
    def model(self) -> Model:
        return self.study.model

    @property
    def rows(self) -> int:
        return int(self.latest["rows"][0])

    @property
    def patients(self) -> int:
        return self.rows - int(self.latest["repeats"][0])

    @property
    def smallest_rows(self) -> int:
        return repeats.smallest_rows(self.latest, self.data.smallest_count)

    @property
    def has_intercept(self) -> bool:
        """One that all hospitals share."""
        return self.model.kind != "cox" and not self.model.hospital_intercepts

    @property
    def is_clustered(self) -> bool:
        return self.model.standard_errors == "clustered"

    @property
    def is_by_patient(self) -> bool:
        """Whether errors are clustered by patient. Hospitals, as clusters, hold whole patients."""
        return self.patients < self.rows and not self.is_clustered

    @property
    def family(self) -> Family:
        kind, ceiling = self.model.kind, inf
        if kind == "poisson":  # at the optimum, expected counts add up to the observed ones
            ceiling = 1 + log(self.latest[f"moments {self.data.label}"][0] * self.rows)
        return Family(kind, outputs_of(self.data, self.model), ceiling)

    @property
    def shared_terms(self) -> list[str | None]:
        """The term of each shared coefficient; None for an intercept."""
        names = [None] * self.has_intercept + [term.name for term in self.terms]
        return names * self.family.outputs

    def weight(self, own_rows: int) -> float:
        """Of each of a hospital's rows."""
        if self.study.training.weighting == "uniform" and own_rows:
            return self.rows / len(self.hospitals) / own_rows
        return 1.0

    def null_intercepts(self) -> Vector:
        """Of the model with no terms; rounded, as a logarithm's last bit varies by machine."""
        data, total = self.data, self.first
        if self.model.kind == "logistic":
            counts = level_counts(total, data.label)
            return np.array([round(log(count / counts[0]), 6) for count in counts[1:]])
        if self.model.kind == "poisson":
            exposure = total[f"moments {data.exposure}" if data.exposure else "rows"][0]
            return np.array([round(log(total[f"moments {data.label}"][0] / exposure), 6)])
        return np.zeros(1)

    def initial(self) -> Vector:
        """Of every fit, side by side."""
        start = np.zeros((self.family.outputs, self.has_intercept + len(self.terms)))
        if self.has_intercept:
            start[:, 0] = self.null_intercepts()
        return np.tile(start.ravel(), 2 if self.data.holdout else 1)

    def sample(self, rows: Rows) -> Sample:
        ones, scaling = int(self.model.kind != "cox"), self.scaling
        x = np.empty((len(rows), ones + len(self.terms)), order="F")
        x[:, :ones] = 1.0
        for place, term in enumerate(self.terms):
            column = x[:, ones + place]
            np.subtract(term.values(rows.columns), scaling.mean[place], out=column)
            column /= scaling.deviation[place]
        y = (rows.columns[self.data.label] - scaling.label_mean) / scaling.label_deviation
        if self.data.time:
            return Sample(x, y, with_near_ties_joined(rows.columns[self.data.time]))
        exposure = self.data.exposure
        return Sample(x, y, rows.columns[exposure] if exposure else np.ones(len(rows)))
