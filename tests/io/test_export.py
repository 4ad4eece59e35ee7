"""M-values and the probe annotation in `export`."""

import anndata
import numpy as np
import pandas as pd
import pytest

import gpumeth

PROBE_IDS = ["cg00000029", "cg00000108", "cg00000109", "cg00000165"]
BETAS = pd.DataFrame({"a": [0.5, 0.8, 0, np.nan], "b": [0.2, 1, 0.5, 0.5]}, PROBE_IDS)
MAX_M_VALUE = np.log2(9999)
M_VALUES = [[0, -2], [2, MAX_M_VALUE], [-MAX_M_VALUE, 0], [np.nan, 0]]
MANIFEST = """IlmnID,Name,AddressA_ID,AddressB_ID,Infinium_Design_Type,Color_Channel,CHR,MAPINFO,\
UCSC_RefGene_Name,UCSC_RefGene_Group,Relation_to_UCSC_CpG_Island
cg00000029,cg00000029,11,,II,,X,500,"A,1;B",Body;TSS200,Island
cg00000108,cg00000108,12,13,I,Red,1,900,C,Body,N_Shore
cg00000109,cg00000109,14,,II,,1,100,,,
cg00000165,cg00000165,15,16,I,Grn,2,300,D,Body,Island
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    BETAS.rename_axis("probe_id").to_csv(directory / "betas.csv")
    (directory / "manifest.csv").write_text(MANIFEST)
    path = directory / "store"
    gpumeth.import_arrays(directory / "betas.csv", store=path, manifest=directory / "manifest.csv")
    return path


def read_export(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path).set_index("probe_id").loc[PROBE_IDS]
    if path.suffix == ".h5ad":
        adata = anndata.read_h5ad(path)
        return adata.var.rename(columns=lambda n: n.removeprefix("probe_")).join(adata.to_df().T)
    separator = "," if path.suffix == ".csv" else "\t"
    return pd.read_csv(path, sep=separator, index_col="probe_id").loc[PROBE_IDS]


def assert_annotation(table):
    assert table["design"].tolist() == ["II", "I", "II", "I"]
    assert table["gene"].isna().tolist() == [False, False, True, False]
    assert table["gene"].iloc[0] == "A,1;B"
    assert table["sex_chromosome"].tolist() == [True, False, False, False]
    assert table["end" if "end" in table else "position"].tolist() == [500, 900, 100, 300]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "bed", "h5ad"])
def test_export_writes_annotated_m_values(suffix, store, cli, tmp_path):
    path = tmp_path / f"m.{suffix}"
    assert cli("export", store, "--scale", "m", "--annotate", "--out", path).code == 0
    table = read_export(path)
    # 1 - beta in float32 has a relative error of 3e-4 at the clipping limit.
    np.testing.assert_allclose(table[["a", "b"]], M_VALUES, rtol=5e-5, atol=1e-6)
    assert_annotation(table)


@pytest.mark.parametrize("suffix", ["tsv", "parquet", "bed"])
def test_export_writes_probe_annotation(suffix, store, tmp_path):
    gpumeth.export(store, tmp_path / f"probes.{suffix}", layer="probes")
    assert_annotation(read_export(tmp_path / f"probes.{suffix}"))


def test_pipeline_exports_m_values_and_annotation(store, tmp_path):
    path = tmp_path / "m.csv"
    text = f'store = "{store}"\n[export]\nout = "{path}"\nscale = "m"\nannotate = true\n'
    (tmp_path / "pipeline.toml").write_text(text)
    gpumeth.run_pipeline(tmp_path / "pipeline.toml")
    assert_annotation(table := read_export(path))
    assert table["a"].iloc[1] == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("x.csv", {"layer": "flags", "scale": "m"}, "needs a layer of betas"),
        ("x.csv", {"layer": "samples", "annotate": True}, "needs a layer of all probes"),
        ("x.bedgraph", {"samples": ["a"], "annotate": True}, "no columns for `annotate=True`"),
        ("x.bedgraph", {"layer": "probes"}, "no annotation columns"),
    ],
)
def test_export_rejects_inapplicable_options(name, options, expected_message, store, tmp_path):
    with pytest.raises(gpumeth.GpumethError, match=expected_message):
        gpumeth.export(store, tmp_path / name, **options)
