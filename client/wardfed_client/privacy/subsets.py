"""The sets of patients that sums are made over."""

from dataclasses import dataclass

from wardfed_client.data.tables.rows import Mask
from wardfed_common.study import HANDFUL


@dataclass(frozen=True)
class Subset:
    columns: tuple[str, ...]
    """All that its sums are made of."""
    rows: Mask
    width: int = 0
    """The number of terms whose products are summed."""

    @property
    def least(self) -> int:
        """So many patients' sums leave each one's values undetermined, with room to spare."""
        return max(HANDFUL, 2 * self.width)
