"""Controls, sex and identity on real arrays of each platform, with either manifest layout."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.io.idat.codec import read_idat
from gpumeth.io.manifest.cache import load_manifest
from gpumeth.io.manifest.control_beads import complete_controls, identify_chip
from gpumeth.methods.quality_control.controls import compute_control_metrics, find_bead_groups
from gpumeth.methods.quality_control.snps import SNP_PANEL, SnpProbes
from gpumeth.store import schema
from gpumeth.store.reader import Store
from gpumeth.store.writer import open_writer
from support import read_layer, read_table, write_idat

CONTROL_FILES = {
    "HM27": "real/manifests/HM27.controls_full_names.csv.gz",
    "HM450": "manifests/HM450.controls.csv.gz",
    "EPIC": "manifests/EPICv1.controls.csv.gz",
    "MSA": "manifests/MSA.controls.csv.gz",
    "MM285": "real/manifests/MM285.controls_illumina_names.csv.gz",
}
# A good array, a manifest, and the chip whose published control names apply.
ARRAYS = {
    "HM27": ("idat/HM27/5318317007_A", "manifests/HM27.illumina_layout.csv.gz", "HM27"),
    "HM450": (
        "real/thinned/HM450/GSM1051533",
        "real/thinned/HM450.thinned_manifest.csv.gz",
        "HM450",
    ),
    "EPIC": ("real/thinned/EPIC/200144450018", "real/thinned/EPIC.thinned_manifest.csv.gz", "EPIC"),
    "EPICv2": (
        "real/thinned/EPICv2/GSM7139627",
        "real/thinned/EPICv2.thinned_manifest.csv.gz",
        "EPIC",
    ),
    "MM285": ("real/idat/MM285/2048", "real/thinned/MM285.thinned_manifest.csv.gz", "MM285"),
    "Mammal40": ("real/idat/Mammal40/GSM4411982", "manifests/Mammal40.ordering.tsv.gz", "EPIC"),
}


def read_controls(data_directory, chip):
    table = pd.read_csv(data_directory / CONTROL_FILES[chip]).iloc[:, [0, 1, 3]]
    table.columns = ["control_address", "control_type", "control_name"]
    return table.assign(control_type=table["control_type"].str.upper())


def find_idat_pair(data_directory, platform):
    prefix = data_directory / ARRAYS[platform][0]
    return sorted(prefix.parent.glob(f"{prefix.name}*"))


def write_sesame_manifest(source, output_directory):
    """Write the same design in SeSAMe's layout, with neither types nor names for the controls."""
    manifest = load_manifest(source)
    probes, addresses = manifest.probes, manifest.controls["control_address"]
    design = {
        "M": probes["probe_address_b"].astype("str").replace("0", "NA"),
        "U": probes["probe_address_a"],
        "col": probes["probe_channel"].str[:1].replace("", "2"),
    }
    controls = pd.DataFrame({"M": "NA", "U": addresses, "col": "2"})
    path = output_directory / "design.ordering.tsv"
    pd.concat([pd.DataFrame(design), controls]).rename_axis("Probe_ID").to_csv(path, sep="\t")
    return path


def inject_failed_conversion(data_directory, platform, output_directory):
    """Simulate unconverted DNA: high U beads, low C beads, and type II controls in green."""
    controls = read_controls(data_directory, ARRAYS[platform][2])
    controls = controls[controls["control_type"].str.startswith("BISULFITE")]
    is_type2 = controls["control_type"].str.endswith("II")
    is_unconverted = controls["control_name"].str.contains(r"U\d|\dU") & ~is_type2
    paths = find_idat_pair(data_directory, platform)
    for path, is_green in zip(paths, (True, False), strict=True):
        idat = read_idat(path)
        is_high_signal = is_unconverted | (is_type2 & is_green)
        levels = pd.Series(np.where(is_high_signal, 9000, 300), controls["control_address"])
        injected = levels.reindex(idat.addresses).to_numpy()
        means = np.where(np.isnan(injected), idat.means, injected).astype(np.uint16)
        name = f"unconverted_{'Grn' if is_green else 'Red'}.idat"
        write_idat(output_directory / name, replace(idat, means=means, barcode="", position=""))


def remove_current_metrics(store):
    """Drop the columns that a release without `qc_metrics_version` did not write."""
    added_columns = [
        *schema.QC_BETA_METRICS,
        schema.QC_NOT_CHECKED,
        schema.QC_SKETCH,
        schema.QC_VERSION,
    ]
    with open_writer(store) as writer:
        writer.samples = writer.samples.drop(columns=added_columns)
        writer.commit()


@pytest.fixture(scope="module")
def platform_stores(data_directory, tmp_path_factory):
    """A directory with one store of thinned arrays for each human platform, after `qc`."""
    directory = tmp_path_factory.mktemp("platforms")
    for platform in ("HM450", "EPIC", "EPICv2"):
        options = {
            "manifest": data_directory / ARRAYS[platform][1],
            "samples": data_directory / "real/samples.csv",
        }
        idats = data_directory / "real/thinned" / platform
        gpumeth.import_arrays(idats, store=directory / platform, **options)
        gpumeth.qc(directory / platform, subject="donor")
    return directory


@pytest.mark.parametrize("chip", ["HM27", "HM450", "EPIC"])
def test_complete_controls_matches_published_tables(chip, data_directory):
    expected = read_controls(data_directory, chip)
    # sesame's 450K table has the restoration bead as a negative control.
    is_used = ~expected["control_type"].str.match("BACKGROUND|PAC|PHI|PUC")
    expected = expected[is_used & (expected["control_name"] != "Negative 604")]
    actual = complete_controls(expected[["control_address"]])
    assert identify_chip(actual) == chip
    assert actual["control_type"].tolist() == expected["control_type"].tolist()
    is_named = expected["control_type"] != "NEGATIVE"
    names = [t["control_name"][is_named].str.replace(" ", "-").tolist() for t in (actual, expected)]
    assert names[0] == names[1]


@pytest.mark.slow
def test_complete_controls_names_sesame_msa_beads(data_directory):
    actual = load_manifest(data_directory / "manifests/MSA.ordering.tsv.gz").controls
    expected = read_controls(data_directory, "MSA").set_index("control_address")
    expected = expected.loc[actual["control_address"]]
    assert actual["control_type"].tolist() == expected["control_type"].tolist()
    groups = [find_bead_groups(controls, "MSA") for controls in (actual, expected)]
    assert len(groups[0]) == 23
    np.testing.assert_equal(*groups)


@pytest.mark.parametrize("chip", ["HM27", "MM285"])
def test_complete_controls_ignores_manifest_names(chip, data_directory):
    alternative_files = {
        "HM27": "manifests/HM27.controls.csv.gz",
        "MM285": "real/manifests/MM285.controls.csv.gz",
    }
    original = read_controls(data_directory, chip).set_index("control_address", drop=False)
    names = pd.read_csv(data_directory / alternative_files[chip], index_col=0).iloc[:, 2]
    renamed = original.assign(control_name=names)
    np.testing.assert_equal(
        *(find_bead_groups(complete_controls(t), chip) for t in (original, renamed))
    )


def test_bead_groups_selects_mouse_beads(data_directory):
    controls = read_controls(data_directory, "MM285")
    groups = find_bead_groups(complete_controls(controls), "MM285")
    names = {group: sorted(controls["control_name"].iloc[rows]) for group, rows in groups.items()}
    assert names["converted_green"] == ["BS1-140C_MUS", "BS1-396C_MUS"]
    assert names["unconverted_red"] == ["BS1-317U_MUS", "BS1-318U_MUS", "BS1-409U_MUS"]
    assert names["conversion_2"] == ["BS2-330_MUS", "BS2-505_MUS", "BS2-649_MUS"]
    assert names["np_at"] == ["NPM-A_MUS", "NPM-T_MUS"]
    assert not {"matched_green", "specificity_2"} & names.keys()


def test_control_metrics_skips_unbound_mammal40_bead(data_directory, xp):
    controls = load_manifest(data_directory / ARRAYS["Mammal40"][1]).controls
    groups = find_bead_groups(controls, identify_chip(controls))
    green, red = np.full((2, 2, len(controls)), 300, np.float32)
    red[:, groups["conversion_2"]] = [[18_000], [250]]
    groups = {name: xp.asarray(rows.astype(np.int32)) for name, rows in groups.items()}
    ratio = compute_control_metrics(xp.asarray(green), xp.asarray(red), groups)["conversion_2"]
    np.testing.assert_array_equal(ratio.tolist(), [60, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("platform", ARRAYS)
def test_qc_detects_failed_conversion_in_both_layouts(platform, data_directory, tmp_path):
    inject_failed_conversion(data_directory, platform, tmp_path / "idat")
    manifest, tables = data_directory / ARRAYS[platform][1], []
    sesame = write_sesame_manifest(manifest, tmp_path)
    for name, path in {"original": manifest, "sesame": sesame}.items():
        inputs = [*find_idat_pair(data_directory, platform), tmp_path / "idat"]
        gpumeth.import_arrays(inputs, store=tmp_path / name, manifest=path)
        table = gpumeth.qc(tmp_path / name)
        assert table["reasons"]["unconverted"].startswith("poor bisulphite conversion")
        assert table["passed"].drop("unconverted").tolist() == [True]
        assert not table["not_checked"].str.contains("conversion").any()
        has_specificity = platform not in ("MM285", "Mammal40")
        assert (table["not_checked"].str.contains("specificity") != has_specificity).all()
        tables.append(table.filter(like="control_"))
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["noob", "illumina", "enmix", "funnorm"])
def test_normalize_is_invariant_to_manifest_layout(method, data_directory, tmp_path):
    manifest = data_directory / ARRAYS["EPIC"][1]
    sesame = write_sesame_manifest(manifest, tmp_path)
    chromosomes = load_manifest(manifest).probes["probe_chromosome"].tolist()
    chromosomes += [""] * len(load_manifest(manifest).controls)
    coordinates = pd.DataFrame({"CpG_chrm": chromosomes, "CpG_beg": 0})
    coordinates.to_csv(tmp_path / "design.hg38.coord.tsv", sep="\t", index=False)
    file_count = 10 if method == "funnorm" else 4
    files = sorted((data_directory / "real/thinned/EPIC").iterdir())[:file_count]
    for name, path in {"original": manifest, "sesame": sesame}.items():
        gpumeth.run(files, store=tmp_path / name, manifest=path, method=method, qc=False)
    actual, expected = read_layer(tmp_path / "sesame"), read_layer(tmp_path / "original")
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_qc_passes_human_arrays_and_predicts_sex(platform_stores, data_directory):
    samples = read_table(data_directory / "real/samples.csv")
    table = pd.concat(
        gpumeth.samples(platform_stores / name) for name in ("HM450", "EPIC", "EPICv2")
    )
    assert set(table.index[table["qc_status"] != "ok"]) == {"GSM2905400", "GSM8772491"}
    recorded_sex = samples["sex"].reindex(table.index).dropna()
    assert table["qc_sex"][recorded_sex.index].to_dict() == recorded_sex.to_dict()
    assert table["qc_not_checked"].str.contains("sex").eq(table["sex"].isna()).all()
    epic_v2_samples = gpumeth.samples(platform_stores / "EPICv2")
    assert (epic_v2_samples["qc_y"] / epic_v2_samples["qc_x"]).between(0.03, 0.07).all()


@pytest.mark.slow
def test_qc_predicts_mouse_sex(data_directory, tmp_path, device):
    """No sex is published for this mouse. Its Y reads background, and its X is inactivated."""
    manifest = data_directory / ARRAYS["MM285"][1]
    probes = load_manifest(manifest).probes
    columns = ["probe_address_a", "probe_address_b"]
    chr_y_addresses, chr19_addresses = (
        probes.loc[probes["probe_chromosome"] == c, columns] for c in ("chrY", "chr19")
    )
    for path in find_idat_pair(data_directory, "MM285"):
        idat = read_idat(path)
        means = pd.Series(idat.means, idat.addresses)
        # One copy of Y gives half the signal of an autosome.
        targets = np.intersect1d(chr_y_addresses, idat.addresses)
        sources = np.resize(np.intersect1d(chr19_addresses, idat.addresses), len(targets))
        means[targets] = means[sources].to_numpy() // 2
        male = replace(idat, means=means.to_numpy(), barcode="", position="")
        write_idat(tmp_path / "idat" / f"male_{path.name[-11:-3]}", male)
    inputs = [*find_idat_pair(data_directory, "MM285"), tmp_path / "idat"]
    gpumeth.import_arrays(inputs, store=tmp_path / "s", manifest=manifest)
    table = gpumeth.qc(tmp_path / "s", device=device)
    assert table["sex"].to_dict() == {"204879580038_R06C02": "F", "male": "M"}


def assert_replicates_match(table, data_directory):
    samples = read_table(data_directory / "real/samples.csv")
    replicates = samples.index[samples["donor"] == "NA12878"]
    assert len(replicates) == 5
    is_same_subject = table["qc_person"] == table["qc_person"][replicates[0]]
    assert set(table.index[is_same_subject]) == set(replicates)
    assert (table["qc_status"][replicates] == "ok").all()
    assert (table["qc_sex"][replicates] == "F").all()
    return replicates


def test_merge_aligns_snps_of_epic_versions(platform_stores, data_directory, tmp_path):
    stores = [platform_stores / name for name in ("EPICv2", "EPIC", "HM450")]
    gpumeth.merge(stores, store=tmp_path / "all")
    table = gpumeth.samples(tmp_path / "all")
    replicates = assert_replicates_match(table, data_directory)
    assert table["qc_person"][table["donor"].notna()].nunique() == 4
    snps = read_layer(tmp_path / "all", "beta_raw").filter(regex="^rs", axis=0)[replicates]
    assert len(snps) == 57
    assert (snps.max(axis=1) - snps.min(axis=1)).max() < 0.3


def test_genotypes_match_across_stores(platform_stores):
    replicates = {"EPIC": "200144450018_R04C01", "EPICv2": "GSM7139627_206909630040_R03C01"}
    first, second = (
        Store(platform_stores / n).samples["qc_genotypes"][name] for n, name in replicates.items()
    )
    genotype_matches = [a == b for a, b in zip(first, second, strict=True) if "3" not in (a, b)]
    assert len(genotype_matches) == 57
    assert all(genotype_matches)


@pytest.mark.slow
def test_qc_aligns_snps_in_legacy_merged_store(
    platform_stores, data_directory, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(SnpProbes, "find_reversed", lambda self, columns: np.zeros((1, 65), bool))
        stores = [platform_stores / "EPIC", platform_stores / "EPICv2"]
        gpumeth.merge(stores, store=tmp_path / "all")
    assert gpumeth.samples(tmp_path / "all")["qc_reasons"].str.contains("genotypes differ").any()
    remove_current_metrics(tmp_path / "all")
    gpumeth.qc(tmp_path / "all", subject="donor")
    table = gpumeth.samples(tmp_path / "all")
    assert_replicates_match(table, data_directory)
    assert table["qc_control_conversion_2"].notna().all()


def test_qc_genotypes_msa_in_450k_orientation(data_directory, tmp_path):
    """No MSA array is available, so real genotypes are given MSA's ids and probe sequences."""
    betas = read_table(data_directory / "matrices/melon_HM450/betas.csv.gz").loc[SNP_PANEL]
    ids = pd.read_csv(data_directory / "manifests/MSA.ordering.tsv.gz", sep="\t")["Probe_ID"]
    ids = ids[ids.str.startswith("rs")]
    msa = betas.reindex(ids.str.replace("_.*", "", regex=True)).fillna(0.02).set_axis(ids)
    # The probes whose bead A ends in T in Illumina's MSA manifest.
    is_reversed = msa.index.str.match(
        "rs(10033147|10796216|10882854|11034952|13369115|1414097|1520670|2208123|3936238"
        "|5926356|5936512|715359|9292570|951295)_"
    )
    msa[is_reversed] = 1 - msa[is_reversed]
    genotypes = []
    for name, table in {"msa": msa, "450k": betas.drop("rs10846239")}.items():
        table.rename_axis("probe_id").to_csv(tmp_path / f"{name}.csv")
        gpumeth.import_arrays(tmp_path / f"{name}.csv", store=tmp_path / name)
        gpumeth.qc(tmp_path / name)
        genotypes.append(Store(tmp_path / name).samples["qc_genotypes"].tolist())
    assert genotypes[0] == genotypes[1]
    assert len(set(genotypes[0])) == 12


def test_qc_recomputes_metrics_of_legacy_store(platform_stores, tmp_path):
    store = Path(shutil.copytree(platform_stores / "EPICv2", tmp_path / "s"))
    expected = gpumeth.qc(store)
    remove_current_metrics(store)
    with open_writer(store) as writer:
        controls = writer.read_axis("control")
        types = controls["control_type"].str.replace(" ", "_")
        writer.write_axis("control", controls.assign(control_type=types, control_name=""))
        writer.samples = writer.samples.assign(
            qc_y=4000.0, qc_control_conversion_2=np.nan, qc_genotypes="012", qc_missing="sheet's"
        )
        writer.commit()
    pd.testing.assert_frame_equal(gpumeth.qc(store), expected)
    assert (gpumeth.samples(store)["sheet_qc_missing"] == "sheet's").all()
