"""Enrichment of selected probes by genomic context, relative to all probes."""

import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.io.manifest.annotation import get_probe_annotation
from gpumeth.utils.identifiers import is_in

_DEFAULT_CATEGORIES = {"island": "OpenSea", "gene_region": "intergenic"}


def get_context_categories(probes: pd.DataFrame) -> pd.DataFrame:
    """Return each probe's island and gene region: the first listed, with no N_ or S_ prefix."""
    context = get_probe_annotation(probes).filter(list(_DEFAULT_CATEGORIES))
    if context.columns.empty:
        raise GpumethError(
            "--context needs the probes' islands or gene regions. Import with a manifest that has "
            "them, or give --annotation with a column named island or gene_region."
        )
    categories = context.apply(lambda column: column.str.replace(r"^[NS]_|;.*", "", regex=True))
    return categories.fillna(_DEFAULT_CATEGORIES)


def compute_context_enrichment(categories: pd.DataFrame, selected_ids: pd.Index) -> pd.DataFrame:
    is_selected = pd.Series(is_in(categories.index, selected_ids), categories.index)
    counts = {name: is_selected.groupby(c).agg(["sum", "size"]) for name, c in categories.items()}
    totals = pd.concat(counts, names=["context", "category"])
    table = pd.DataFrame(
        {"probes": totals["sum"], "share": totals["sum"] / max(len(selected_ids), 1)}
    )
    table["share_of_all"] = totals["size"] / len(categories)
    table["enrichment"] = table["share"] / table["share_of_all"]
    return table.reset_index("category")
