"""Export of regions, and to BED, bedGraph and AnnData."""

import gzip

import anndata
import numpy as np
import pandas as pd
import pytest

import gpumeth
from support import assert_same_values, read_layer, read_table


def read_probe_positions(study):
    names = ["probe_chromosome", "probe_position"]
    probes = gpumeth.open(study.normalized_store)[names].to_dataframe()
    return probes[names].rename(columns=lambda name: name.removeprefix("probe_"))


@pytest.mark.slow
def test_export_selects_regions_from_text_or_bed(study, cli, tmp_path):
    positions = read_probe_positions(study)
    ends = (
        positions[positions["chromosome"] == "chr2"]["position"].sort_values().iloc[[3, 9]].tolist()
    )
    expected = positions.query(
        "chromosome == 'chr22' or (chromosome == 'chr2' and @ends[0] <= position <= @ends[1])"
    )
    (tmp_path / "r.bed").write_text(
        f"track name=x\nchr2\t{ends[0] - 1}\t{ends[1]}\n22\t0\t999999999\n"
    )
    command = ["export", study.normalized_store, "--out", tmp_path / "o.csv"]
    command += ["--samples", ",".join(study.ids[:2])]
    for regions in ([f"2:{ends[0]:,}-{ends[1]:,}", "CHR22"], [tmp_path / "r.bed"]):
        arguments = [argument for region in regions for argument in ("--region", region)]
        assert cli(*command, *arguments).code == 0
        actual = read_table(tmp_path / "o.csv")
        assert list(actual.index) == list(expected.index) and list(actual) == study.ids[:2]
        assert_same_values(read_layer(study.normalized_store), actual)
    assert (
        len(read_table(tmp_path / "o.csv").loc[expected.query("chromosome == 'chr2'").index]) == 7
    )
    expected_messages = {"chr99": "No probe", "chr1:9-5": "ends before", "a:b": "nor like"}
    for region, expected_message in expected_messages.items():
        assert expected_message in cli(*command, "--region", region).err


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["1GB", "300kB"])
def test_bed_export_is_sorted_and_zero_based(memory, study, tmp_path):
    gpumeth.export(study.normalized_store, tmp_path / "o.bed.gz", memory=memory)
    bed = pd.read_csv(tmp_path / "o.bed.gz", sep="\t", index_col="probe_id")
    expected = read_probe_positions(study).sort_values(["chromosome", "position"], kind="stable")
    assert list(bed.index) == list(expected.index)
    assert bed.iloc[:, :3].to_numpy().tolist() == [
        [chromosome, position - 1, position] for chromosome, position in expected.to_numpy()
    ]
    assert_same_values(bed, read_layer(study.normalized_store))


@pytest.mark.slow
def test_bedgraph_export_writes_single_sample(study, cli, tmp_path):
    command = ("export", study.normalized_store, "--out", tmp_path / "o.bedGraph.gz")
    assert "--samples" in cli(*command).err and not list(tmp_path.glob("o.*"))
    assert cli(*command, "--samples", study.ids[3]).code == 0
    rows = [
        line.split("\t") for line in gzip.decompress(command[3].read_bytes()).decode().splitlines()
    ]
    expected = (
        read_probe_positions(study)
        .assign(beta=read_layer(study.normalized_store)[study.ids[3]])
        .dropna()
    )
    expected = expected.sort_values(["chromosome", "position"])
    assert len(expected) < 6000
    actual = [(chromosome, int(end), np.float32(value)) for chromosome, _, end, value in rows]
    assert actual == list(expected.itertuples(index=False, name=None))


@pytest.mark.slow
def test_h5ad_export_is_readable_by_anndata(study, tmp_path):
    case_id = gpumeth.samples(study.normalized_store, where="case == 1").index[2]
    gpumeth.samples(study.normalized_store, update=pd.DataFrame({"case/control": ["a"]}, [case_id]))
    gpumeth.export(study.normalized_store, tmp_path / "o.h5ad", where="case == 1", memory="200kB")
    adata = anndata.read_h5ad(tmp_path / "o.h5ad")
    table = gpumeth.samples(study.normalized_store, where="case == 1")
    assert adata.shape == (7, 6000) and list(adata.obs["age"]) == list(table["age"])
    assert adata.obs["case_control"].dropna().to_dict() == {case_id: "a"}
    assert list(adata.var["probe_chromosome"]) == list(read_probe_positions(study)["chromosome"])
    assert_same_values(read_layer(study.normalized_store), adata.to_df().T)
