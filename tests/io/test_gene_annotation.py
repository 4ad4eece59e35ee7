"""Genes and islands from UCSC's tables, for manifests that have positions only."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from gpumeth.io.manifest import annotation_cache
from gpumeth.io.manifest.gene_annotation import find_genes, find_island_relations, get_genome_tables
from manifest_mirror import serve_mirror
from support import read_table

GENE_FILE_NAME, ISLAND_FILE_NAME = "hg38.refGene.txt.gz", "hg38.cpgIslandExt.txt.gz"
# In hg38, cg00000292 is at chr16:28878779 and cg00002426 at chr3:57757816.
TABLE_CONTENTS = {
    GENE_FILE_NAME: (
        "100\tNM_1\tchr16\t+\t28878878\t28890000\t28879000\t28889000\t2\t28878878,28888000,\t"
        "28879100,28890000,\t0\tALPHA\tcmpl\tcmpl\t0,1,\n"
        "101\tNR_2\tchr16\t-\t28870000\t28880000\t28880000\t28880000\t1\t28870000,\t28880000,\t"
        "0\tNA\tunk\tunk\t-1,\n"
    ),
    ISLAND_FILE_NAME: "585\tchr3\t57756000\t57757000\tCpG: 80\t1000\t80\t700\t16\t70\t0.8\n",
}


def write_tables(directory):
    for name, text in TABLE_CONTENTS.items():
        (directory / name).write_bytes(gzip.compress(text.encode()))


def make_probes(chromosomes, positions):
    return pd.DataFrame({"probe_chromosome": chromosomes, "probe_position": positions})


@pytest.fixture
def mirror(tmp_path, monkeypatch, empty_cache):
    with serve_mirror(tmp_path / "served", monkeypatch) as state:
        yield state


@pytest.fixture
def store(data_directory, empty_cache, tmp_path):
    manifest = data_directory / "manifests/HM27.ordering.tsv.gz"
    gpumeth.import_arrays(
        data_directory / "idat/HM27_titration", store=tmp_path / "s", manifest=manifest
    )
    sheet = pd.DataFrame({"sample_id": gpumeth.samples(tmp_path / "s").index, "dose": range(6)})
    gpumeth.samples(tmp_path / "s", update=sheet)
    return tmp_path / "s"


def assert_annotated(results):
    genes = results.loc["cg00000292", ["gene", "gene_region"]].tolist()
    assert genes == ["ALPHA;NA", "TSS200;Body"]
    assert results.loc["cg00002426", "island"] == "S_Shore"


def test_island_relations_match_illumina(data_directory):
    probes = read_table(data_directory / "matrices/melon_HM450/probes.csv.gz").dropna(
        subset="MAPINFO"
    )
    islands = probes["UCSC_CPG_ISLANDS_NAME"].dropna().drop_duplicates()
    islands = islands.str.extract(r"(?P<chromosome>\w+):(?P<start>\d+)-(?P<end>\d+)")
    actual = find_island_relations(
        make_probes("chr" + probes["CHR"].astype(str), probes["MAPINFO"].astype(int)),
        islands.astype({"start": int, "end": int}),
    )
    expected = probes["RELATION_TO_UCSC_CPG_ISLAND"].fillna("")
    assert expected.nunique() == 6
    assert (actual["probe_island"].to_numpy() == expected.to_numpy()).mean() > 0.999


def classify_position(position, strand, start, coding_start, exon_boundary, coding_end, end):
    """Return the region of the 0-based `position`. The two exons meet at `exon_boundary`."""
    upstream_distance = start - position if strand == "+" else position - end + 1
    if 0 < upstream_distance <= 1500:
        return "TSS200" if upstream_distance <= 200 else "TSS1500"
    if not start <= position < end:
        return None
    if coding_start == coding_end:
        return "Body"
    if (position < exon_boundary) == (strand == "+"):
        return "1stExon"
    if coding_start <= position < coding_end:
        return "Body"
    return "5'UTR" if (position < coding_start) == (strand == "+") else "3'UTR"


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["chr1", "chr2"]),
            st.sampled_from("+-"),
            st.lists(st.integers(0, 4000), min_size=4, max_size=4).map(sorted),
            st.floats(0, 1),
            st.sampled_from("ABC"),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_find_genes_matches_reference_implementation(tmp_path_factory, transcripts):
    lines, expected = [], {}
    for chromosome, strand, (start, coding_start, coding_end, end), fraction, gene in transcripts:
        exon_boundary = start + int(fraction * (end - start))
        exons = f"2\t{start},{exon_boundary},\t{exon_boundary},{end},"
        bounds = f"{start}\t{end}\t{coding_start}\t{coding_end}"
        lines.append(f"0\tNM\t{chromosome}\t{strand}\t{bounds}\t{exons}\t0\t{gene}\n")
        for position in range(5600) if chromosome == "chr1" else ():
            if region := classify_position(
                position, strand, start, coding_start, exon_boundary, coding_end, end
            ):
                expected.setdefault(position, set()).add((gene, region))
    path = tmp_path_factory.getbasetemp() / "transcripts.txt"
    path.write_text("".join(lines))
    probes = make_probes(["chr1"] * 5600 + ["chr1", "chr9", ""], [*range(1, 5601), 0, 500, 500])
    table = find_genes(probes, get_genome_tables("hg38")["probe_gene"].parse(path))
    actual = {
        position: set(zip(genes.split(";"), regions.split(";"), strict=True))
        for position, genes, regions in table[table["probe_gene"] != ""].itertuples()
    }
    assert actual == expected


@pytest.mark.slow
def test_analyses_download_annotation_once(store, mirror, tmp_path):
    write_tables(mirror.directory)
    assert_annotated(gpumeth.ewas(store, test="dose", genes=tmp_path / "genes.csv", top=30_000))
    assert "ALPHA" in read_table(tmp_path / "genes.csv").index
    gpumeth.select(store, top=100, context=tmp_path / "context.csv")
    assert set(read_table(tmp_path / "context.csv").index) == {"island", "gene_region"}
    assert mirror.requests.count(GENE_FILE_NAME) == mirror.requests.count(ISLAND_FILE_NAME) == 1


@pytest.mark.slow
def test_failed_download_warns_and_is_retried_after_delay(store, mirror, monkeypatch, caplog):
    for _ in range(2):
        caplog.clear()
        assert "gene" not in gpumeth.ewas(store, test="dose")
        assert f"gpumeth manifest add {GENE_FILE_NAME}" in caplog.text and "HTTP 404" in caplog.text
    assert mirror.requests.count(GENE_FILE_NAME) == 1
    write_tables(mirror.directory)
    monkeypatch.setattr(annotation_cache, "_RETRY_DELAY_SECONDS", 0)
    assert_annotated(gpumeth.ewas(store, test="dose"))


def test_manifest_add_installs_tables_offline(store, cli, tmp_path):
    write_tables(tmp_path)
    shutil.copyfile(tmp_path / GENE_FILE_NAME, tmp_path / "refGene.txt.gz")
    assert "as in hg38.refGene.txt.gz" in cli("manifest", "add", tmp_path / "refGene.txt.gz").err
    (tmp_path / "hg19.refGene.txt.gz").write_text("<html>Not found</html>")
    assert "not UCSC's" in cli("manifest", "add", tmp_path / "hg19.refGene.txt.gz").err
    assert cli("manifest", "add", tmp_path / GENE_FILE_NAME, tmp_path / ISLAND_FILE_NAME).code == 0
    assert f"tables: {ISLAND_FILE_NAME}, {GENE_FILE_NAME}\n" in cli("manifest", "list").out
    assert_annotated(gpumeth.ewas(store, test="dose"))


@pytest.mark.slow
def test_import_stores_annotation_of_matching_genome_only(
    data_directory, hm27_manifest, mirror, tmp_path
):
    write_tables(mirror.directory)
    assert gpumeth.add_manifest("hg38") == "hg38"
    (tmp_path / "hg18.csv").write_bytes(
        gzip.decompress(hm27_manifest.read_bytes()).replace(b",38,", b",36,")
    )
    for name, manifest in (("hg38", hm27_manifest), ("hg18", tmp_path / "hg18.csv")):
        gpumeth.import_arrays(
            data_directory / "idat/HM27", store=tmp_path / name, manifest=manifest
        )
    assert gpumeth.open(tmp_path / "hg38")["probe_gene"].sel(probe="cg00000292") == "ALPHA;NA"
    assert "probe_gene" not in gpumeth.open(tmp_path / "hg18").coords


def test_user_annotation_takes_precedence(store, mirror):
    annotation = pd.DataFrame({"gene": "OWN", "island": "Island"}, ["cg00000292"])
    results = gpumeth.ewas(store, test="dose", annotation=annotation)
    np.testing.assert_array_equal(results["gene"].dropna(), ["OWN"])
    assert GENE_FILE_NAME not in mirror.requests and ISLAND_FILE_NAME not in mirror.requests
