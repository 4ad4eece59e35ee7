"""Selected samples and probes of a store's layer, as a `MatrixReader`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpumeth.store.reader import Store


@dataclass(frozen=True)
class StoreReader:
    store: Store
    layer: str
    columns: np.ndarray
    rows: np.ndarray
    is_hidden: np.ndarray  # the probes that read as NaN

    def __call__(
        self, probes: slice | np.ndarray, samples: slice | np.ndarray = slice(None), /
    ) -> np.ndarray:
        values = self.store.read_layer(self.layer, self.columns[samples], self.rows[probes])
        values[:, self.is_hidden[probes]] = np.nan
        return values

    def take_subset(self, probes: np.ndarray, samples: np.ndarray) -> "StoreReader":
        rows, is_hidden = self.rows[probes], self.is_hidden[probes]
        return replace(self, columns=self.columns[samples], rows=rows, is_hidden=is_hidden)

    def fill_tiles(self, probes: slice, tiles: Sequence[np.ndarray]) -> None:
        """Read all samples into `tiles`, which are consecutive blocks of `probes`."""
        self.store.fill_blocks(self.layer, self.columns, self.rows[probes], tiles)
        if (is_hidden := self.is_hidden[probes]).any():
            for tile in tiles:
                tile[:, is_hidden[: tile.shape[1]]] = np.nan
                is_hidden = is_hidden[tile.shape[1] :]
