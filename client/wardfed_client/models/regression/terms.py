"""The columns of the design matrix: numbers, levels against their reference, and interactions."""

from dataclasses import dataclass
from itertools import product

from wardfed_client.data.tables.rows import Columns
from wardfed_client.settings.sections import Data, Model
from wardfed_common.crypto.fixed_point import Vector


@dataclass(frozen=True)
class Factor:
    """A numeric column, or whether a row has one level of a categorical column."""

    column: str
    level: int | None
    name: str

    def values(self, columns: Columns) -> Vector:
        values = columns[self.column]
        return values if self.level is None else (values == self.level).astype(float)


@dataclass(frozen=True)
class Term:
    factors: tuple[Factor, ...]

    @property
    def name(self) -> str:
        return " × ".join(factor.name for factor in self.factors)

    def values(self, columns: Columns) -> Vector:
        first, *others = (factor.values(columns) for factor in self.factors)
        return first * others[0] if others else first


def terms_of(data: Data, model: Model) -> tuple[Term, ...]:
    factors = {column: [Factor(column, None, column)] for column in data.numeric}
    for column, levels in data.categorical.items():
        factors[column] = [Factor(column, i, f"{column}={n}") for i, n in enumerate(levels) if i]
    alone = (Term((factor,)) for group in factors.values() for factor in group)
    pairs = (Term(pair) for a, b in model.interactions for pair in product(factors[a], factors[b]))
    return (*alone, *pairs)
