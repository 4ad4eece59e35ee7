"""Genes and CpG islands from UCSC's tables, for manifests that have positions only.

Illumina's annotation derives from the same two tables, and its category names are used here.
"""

import hashlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from gpumeth.errors import GpumethError
from gpumeth.io.compression import open_input
from gpumeth.io.manifest.annotation_cache import AnnotationTable, load_derived_table
from gpumeth.io.manifest.published_files import PublishedFile
from gpumeth.utils.filesystem import get_file_signature
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

GENOMES = ("hg18", "hg19", "hg38", "mm10", "mm39")
_GENOME_ALIASES = {"GRCm38": "mm10", "GRCm39": "mm39"}
_UCSC_URL = "https://hgdownload.soe.ucsc.edu/goldenPath/{genome}/database/{table}.txt.gz"
# Cached results are keyed by this. Increment it whenever they change.
_ALGORITHM_VERSION = 1

# Column indices in UCSC's tables. Starts are 0-based, and ends are exclusive.
_ISLAND_COLUMNS = {1: "chromosome", 2: "start", 3: "end"}
_TRANSCRIPT_COLUMNS = {
    2: "chromosome",
    3: "strand",
    4: "start",
    5: "end",
    6: "coding_start",
    7: "coding_end",
    9: "exon_starts",
    10: "exon_ends",
    12: "gene",
}
_GENE_REGIONS = ("TSS200", "TSS1500", "1stExon", "5'UTR", "3'UTR", "Body")  # by precedence
_PROXIMAL_BASES, _PROMOTER_BASES = 200, 1500
_SHORE_BASES, _SHELF_BASES = 2000, 4000
_CHROMOSOME_STRIDE = 2**41  # greater than any position


def _read_ucsc_table(path: Path, columns: dict[int, str], table_name: str) -> pd.DataFrame:
    try:
        with open_input(path) as file:
            table = pd.read_csv(
                file,
                sep="\t",
                header=None,
                usecols=list(columns),
                dtype="str",
                comment="#",
                keep_default_na=False,
            ).rename(columns=columns)
        if "strand" in table:  # the first exon's inner boundary
            first_end = table.pop("exon_ends").str.replace(",.*", "", regex=True)
            last_start = table.pop("exon_starts").str.extract(r"(\d+),?$", expand=False)
            table["exon_end"] = first_end.where(table["strand"] == "+", last_start)
        return table.astype(dict.fromkeys(table.filter(regex="start|end"), "int64"))
    except ValueError as error:
        raise GpumethError(f"{path} is not UCSC's tab-separated {table_name} table.") from error


def get_genome_tables(genome: str) -> dict[str, AnnotationTable]:
    """Return UCSC's tables for `genome`, by the probe column that each provides."""
    genome = _GENOME_ALIASES.get(genome, genome)
    layouts = {
        "probe_gene": ("refGene", _TRANSCRIPT_COLUMNS),
        "probe_island": ("cpgIslandExt", _ISLAND_COLUMNS),
    }
    return {
        column: AnnotationTable(
            PublishedFile(_UCSC_URL.format(genome=genome, table=name), name_prefix=f"{genome}."),
            partial(_read_ucsc_table, columns=columns, table_name=name),
        )
        for column, (name, columns) in layouts.items()
        if genome in GENOMES
    }


def _linearize_coordinates(
    probes: pd.DataFrame, features: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    """Put all chromosomes on one 0-based axis. Probes without a known one become negative."""
    codes, chromosomes = pd.factorize(features["chromosome"])
    features = features.copy()
    for column in features.filter(regex="start|end"):
        features[column] += codes * _CHROMOSOME_STRIDE
    probe_codes = chromosomes.get_indexer(pd.Index(probes["probe_chromosome"]))
    positions = probes["probe_position"].to_numpy(np.int64)
    return np.where(positions > 0, probe_codes, -1) * _CHROMOSOME_STRIDE + positions - 1, features


def find_island_relations(probes: pd.DataFrame, islands: pd.DataFrame) -> pd.DataFrame:
    """Return `probe_island`: the relation to an island, or "" beyond every shelf."""
    positions, islands = _linearize_coordinates(probes, islands)
    starts, ends = (np.sort(islands[name].to_numpy()) for name in ("start", "end"))
    next_index = np.searchsorted(starts, positions, "right")
    to_next = np.append(starts, 2**62)[next_index] - positions
    from_previous = positions + 1 - np.append(-(2**62), ends)[next_index]
    relations = {  # in Illumina's order of precedence, for a probe between two islands
        "Island": from_previous <= 0,
        "N_Shore": to_next <= _SHORE_BASES,
        "S_Shore": from_previous <= _SHORE_BASES,
        "N_Shelf": to_next <= _SHELF_BASES,
        "S_Shelf": from_previous <= _SHELF_BASES,
    }
    names = np.select(list(relations.values()), list(relations), "")
    return pd.DataFrame({"probe_island": names}, dtype="str")


def find_genes(probes: pd.DataFrame, transcripts: pd.DataFrame) -> pd.DataFrame:
    """Return `probe_gene` and `probe_gene_region`: parallel lists of the distinct pairs."""
    positions, transcripts = _linearize_coordinates(probes, transcripts)
    is_forward = (transcripts["strand"] == "+").to_numpy()
    order = np.argsort(positions)
    start, stop = np.searchsorted(
        positions[order],
        [
            transcripts["start"] - _PROMOTER_BASES * is_forward,
            transcripts["end"] + _PROMOTER_BASES * ~is_forward,
        ],
    )
    counts = stop - start
    pair_transcripts = np.repeat(np.arange(len(transcripts)), counts)
    pair_probes = order[
        np.repeat(start - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    ]

    def get_offsets(forward_column: str, reverse_column: str) -> np.ndarray:
        """Return each pair's distance downstream of a boundary; negative if upstream of it."""
        forward = positions[pair_probes] - transcripts[forward_column].to_numpy()[pair_transcripts]
        reverse = transcripts[reverse_column].to_numpy()[pair_transcripts] - positions[pair_probes]
        return np.where(is_forward[pair_transcripts], forward, reverse - 1)

    from_start = get_offsets("start", "end")
    is_coding = (transcripts["coding_start"] < transcripts["coding_end"]).to_numpy()
    is_coding = is_coding[pair_transcripts]
    conditions = [
        (from_start < 0) & (from_start >= -_PROXIMAL_BASES),
        from_start < 0,
        is_coding & (get_offsets("exon_end", "exon_end") < 0),
        is_coding & (get_offsets("coding_start", "coding_end") < 0),
        is_coding & (get_offsets("coding_end", "coding_start") >= 0),
    ]
    regions = np.select(conditions, range(len(conditions)), len(conditions))
    gene_codes, genes = pd.factorize(transcripts["gene"], sort=True)
    shape = len(probes), len(_GENE_REGIONS), len(genes)
    keys = np.ravel_multi_index((pair_probes, regions, gene_codes[pair_transcripts]), shape)
    probe_indices, regions, gene_codes = np.unravel_index(np.sort(pd.unique(keys)), shape)
    offsets = np.searchsorted(probe_indices, np.arange(len(probes) + 1))

    def join_names(names: Collection[str], codes: np.ndarray) -> pd.Series:
        lists = pa.ListArray.from_arrays(offsets, pa.array(list(names), pa.string()).take(codes))
        return compute.binary_join(lists, ";").to_pandas()

    return pd.DataFrame(
        {
            "probe_gene": join_names(genes, gene_codes),
            "probe_gene_region": join_names(_GENE_REGIONS, regions),
        }
    )


_ANNOTATORS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]] = {
    "probe_gene": find_genes,
    "probe_island": find_island_relations,
}


def get_missing_tables(columns: Collection[str], genome: str) -> dict[str, AnnotationTable]:
    """Return the tables that would add genes or islands to probes that have these `columns`."""
    if "probe_chromosome" not in columns or "probe_position" not in columns:
        return {}
    return {name: table for name, table in get_genome_tables(genome).items() if name not in columns}


def _annotate_probes(table: AnnotationTable, column: str, probes: pd.DataFrame) -> pd.DataFrame:
    codes, chromosomes = pd.factorize(probes["probe_chromosome"])
    key = hashlib.sha256(codes.astype(np.int16).tobytes())
    key.update(probes["probe_position"].to_numpy(np.int64).tobytes())
    signature = get_file_signature(table.path)
    key.update(f"{list(chromosomes)}{table.file.name}{signature}{_ALGORITHM_VERSION}".encode())
    annotation = load_derived_table(
        key.digest(), lambda: _ANNOTATORS[column](probes, table.parse(table.path))
    )
    return probes.assign(**{str(name): values.array for name, values in annotation.items()})


def add_gene_annotation(
    probes: pd.DataFrame, genome: str, *, download: bool, provided_columns: Collection[str] = ()
) -> pd.DataFrame:
    """Add the gene and island columns that are neither in `probes` nor in `provided_columns`.

    Without `download`, only installed tables are used. A failed download is a warning.
    """
    for column, table in get_missing_tables(probes.columns, genome).items():
        if column in provided_columns:
            continue
        try:
            if download:
                table.ensure_installed()
            if table.path.exists():
                probes = _annotate_probes(table, column, probes)
        except GpumethError as error:
            log.warning(f"The probes have no {column.removeprefix('probe_')} annotation: {error}")
    return probes
