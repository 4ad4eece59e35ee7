"""Writing regions as a table, or as BED."""

import numpy as np
import pandas as pd

from gpumeth.io.tables.sidecars import write_table_with_sidecar
from gpumeth.io.tables.writer import BED_GRAPH, TableFile


def write_regions(file: TableFile, regions: pd.DataFrame) -> None:
    if not file.layout:
        write_table_with_sidecar(file.path, regions)
        return
    # BED intervals are 0-based and exclude the end.
    track = pd.DataFrame({"start": regions["start"] - 1, "end": regions["end"]})
    if file.layout == BED_GRAPH:
        track["effect"] = regions["effect"]
    else:
        track["name"] = "region_" + regions.index.astype("str")
        track["score"] = np.rint(1000 * (1 - regions["fwer"])).astype(int)
    track.index = pd.Index(regions["chromosome"], name="#chrom")
    file.write_frame(track.sort_values(["#chrom", "start"]))
