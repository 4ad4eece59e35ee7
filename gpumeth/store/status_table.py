"""The table of per-sample statuses that a command returns."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

# The status of a sample that an earlier command has already processed.
PRESENT = "present"


def build_status_table(store: Path, rows: Iterable[tuple[str, str, str]]) -> pd.DataFrame:
    """Return a table of `rows`, each of which is (sample id, status, reason)."""
    table = pd.DataFrame(list(rows), columns=["sample_id", "status", "reason"], dtype="str")
    return table.set_index("sample_id").assign(store=str(store))
