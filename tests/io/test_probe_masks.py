"""Probe masks: their agreement with independent lists, the flags, and --exclude-probes."""

import gzip
import hashlib
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from gpumeth.arguments import load_cohort
from gpumeth.io.manifest.cache import load_manifest
from gpumeth.io.masks import MASK_COLUMNS, lists
from gpumeth.io.masks.exclusion import parse_exclusion
from gpumeth.io.masks.flags import compute_probe_flags
from gpumeth.stats.multiple_testing import adjust_benjamini_hochberg
from gpumeth.store.selection import ProbeSelection
from manifest_mirror import serve_mirror
from support import read_layer, read_table

FLAG_COLUMNS = list(MASK_COLUMNS.values())
EXCLUDED_MASKS = "snp,cross-reactive,sex-chromosomes"


def compute_flags_for_ids(ids, platform=""):
    return compute_probe_flags(pd.DataFrame(index=pd.Index(ids, dtype="str")), platform).table


def read_ids(path):
    return pd.Index(pd.read_csv(path, sep="\t" if ".tsv" in path.name else ",").iloc[:, 0])


def make_cohort(ids, sample_count=12):
    sample_ids = pd.Index([f"s{index}" for index in range(sample_count)], name="sample_id")
    values = np.random.default_rng(1).beta(4, 4, (len(ids), sample_count)).astype(np.float32)
    samples = pd.DataFrame({"case": np.arange(sample_count) % 2, "plate": "a"}, sample_ids)
    samples.loc[sample_ids[sample_count // 2 :], "plate"] = "b"
    return pd.DataFrame(values, pd.Index(ids, name="probe_id"), sample_ids), samples


def import_cohort(betas, samples, store, **options):
    betas.to_parquet(path := store.with_suffix(".parquet"))
    gpumeth.import_arrays(path, store=store, samples=samples.reset_index(), **options)
    return store


@pytest.fixture(scope="module")
def _source_cohort(data_directory, tmp_path_factory):
    manifest = data_directory / "real/thinned/HM450.thinned_manifest.csv.gz"
    betas, samples = make_cohort(load_manifest(manifest).probes.index)
    directory = tmp_path_factory.mktemp("masks")
    return betas, samples, import_cohort(betas, samples, directory / "s", manifest=manifest)


@pytest.fixture
def store(_source_cohort, tmp_path):
    return shutil.copytree(_source_cohort[2], tmp_path / "s")


@pytest.fixture(scope="module")
def retained_ids(_source_cohort):
    flags = compute_flags_for_ids(_source_cohort[0].index, "HM450")
    chromosomes = gpumeth.open(_source_cohort[2])["probe_chromosome"].to_pandas()
    is_excluded = flags["snp"] | flags["cross_reactive"] | chromosomes.isin(["chrX", "chrY"])
    return list(flags.index[~is_excluded])


@pytest.mark.slow
def test_hm450_masks_agree_with_independent_lists(data_directory):
    design = read_table(data_directory / "manifests/HM450.design.csv.gz")
    flags = compute_flags_for_ids(design.index)
    assert not flags.isna().any(axis=None)
    snps = read_table(data_directory / "manifests/HM450.snps_dbsnp147.csv.gz")
    frequency = snps[["CpG_maf", "SBE_maf"]].max(axis=1)
    assert flags["snp"][frequency.index[frequency >= 0.01]].mean() > 0.9
    assert flags["snp"][frequency.index[frequency >= 0.05]].mean() > 0.95
    assert flags.index[flags["snp"]].isin(snps.index).mean() > 0.85
    is_sex_linked = design["chr_hg19"].isin(["chrX", "chrY"])
    is_cpg = design.index.str.startswith("c")
    np.testing.assert_array_equal(flags["sex_chromosome"][is_cpg], is_sex_linked[is_cpg])


def test_epic_poor_mapping_agrees_with_mapping_quality(data_directory):
    flags = compute_flags_for_ids(read_ids(data_directory / "real/manifests/EPIC.ordering.tsv.gz"))
    coordinates = pd.read_csv(data_directory / "real/manifests/EPIC.hg38.coord.tsv.gz", sep="\t")
    quality = coordinates["mapQ"]
    assert flags["poor_mapping"][(quality < 10).to_numpy()].mean() > 0.98
    assert (quality[flags["poor_mapping"].to_numpy(bool)] < 40).mean() > 0.85


def test_epicv2_masks_agree_with_independent_lists(data_directory):
    path = data_directory / "real/manifests/EPICv2.chrY_chr0_ewastools.csv.gz"
    chromosomes = read_table(path)["chr38"]
    chromosomes = chromosomes[chromosomes.index.str.startswith("c")]
    flags = compute_flags_for_ids(chromosomes.index, "EPICv2")
    np.testing.assert_array_equal(flags["sex_chromosome"], chromosomes == "chrY")
    assert flags["poor_mapping"][chromosomes == "chr0"].all()


@pytest.mark.slow
def test_mouse_masks_agree_with_mapping_quality(data_directory):
    probes = load_manifest(data_directory / "manifests/MM285.ordering.tsv.gz").probes
    flags = compute_flags_for_ids(probes.index)
    assert flags["poor_mapping"][probes["probe_mapping_quality"] < 10].mean() > 0.98
    assert flags["poor_mapping"].mean() < 0.04 and "snp" not in flags


@pytest.mark.parametrize(
    ("path", "stride", "expected"),
    [
        ("manifests/HM450.genes.csv.gz", 997, "EPIC"),
        ("manifests/EPICv1.probes_chr.csv.gz", 1999, "EPIC"),
        ("manifests/EPICv2.mask.csv.gz", 101, "EPICv2"),
        ("manifests/HM27.ordering.tsv.gz", 1, "HM27"),
        ("manifests/Mammal40.ordering.tsv.gz", 1, "Mammal40"),
        ("manifests/MSA.ordering.tsv.gz", 1, "MSA"),
        ("manifests/MSA.ordering.tsv.gz", 50, None),
        ("manifests/Mammal40.ordering.tsv.gz", 10, None),
    ],
)
def test_infer_platform_from_probe_ids(path, stride, expected, data_directory):
    assert lists.infer_platform(read_ids(data_directory / path)[::stride]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "genome"), [("HM27", "hg38"), ("MSA", "hg38"), ("Mammal40", "hg38")]
)
def test_flags_use_mapping_quality_offline(platform, genome, data_directory, empty_cache):
    coordinates = pd.read_csv(
        data_directory / f"manifests/{platform}.{genome}.coord.tsv.gz", sep="\t"
    )
    probes = load_manifest(data_directory / f"manifests/{platform}.ordering.tsv.gz").probes
    coordinates = coordinates.set_axis(
        read_ids(data_directory / f"manifests/{platform}.ordering.tsv.gz")
    )
    flags = compute_probe_flags(probes, platform, genome).table
    np.testing.assert_array_equal(flags["poor_mapping"], ~(coordinates["mapQ"][probes.index] >= 10))
    assert flags["snp"].hasnans and flags["snp"].dropna().all()  # unknown, never False


def test_flags_use_manifest_snp_columns(empty_cache, tmp_path):
    (tmp_path / "m.csv").write_text(
        "IlmnID,AddressA_ID,AddressB_ID,Color_Channel,CHR,SNP_DISTANCE,SNP_MinorAlleleFrequency\n"
        "cg1,1,,,X,30;1,0.001;0.010000\ncg2,2,,,2,1;30,0.001;0.4\ncg3,3,,,0,,\n"
        'cg4,4,,,2,1,"0,25"\ncg5,5,,,2,1;2,0.001\n'
    )
    flags = compute_probe_flags(load_manifest(tmp_path / "m.csv").probes).table
    assert flags.to_dict("list") == {
        "snp": [True, False, False, None, None],
        "poor_mapping": [None, None, True, None, None],
        "sex_chromosome": [True, False, None, False, False],
    }


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["SNPs, Cross_Reactive"], ["snp", "cross-reactive"]),
        (["sex", "poor mapping,", "sex-chromosome"], ["poor-mapping", "sex-chromosomes"]),
        (["crossreactive-probes", "XY"], ["cross-reactive", "sex-chromosomes"]),
    ],
)
def test_parse_exclusion_accepts_spellings(values, expected):
    assert parse_exclusion(values).mask_names == expected


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=3), min_size=1, max_size=8))
def test_filter_rows_keeps_remaining_replicates(groups):
    starts = np.cumsum([0, *map(len, groups)])
    probes = ProbeSelection(pd.RangeIndex(len(groups)), np.arange(starts[-1]), starts)
    actual = probes.filter_rows(np.concatenate(groups))
    expected = {
        index: list(starts[index] + np.flatnonzero(group))
        for index, group in enumerate(groups)
        if any(group)
    }
    rows = np.split(actual.rows, actual.starts[1:])[:-1]
    assert dict(zip(actual.ids, map(list, rows), strict=True)) == expected


ANALYSIS_OPTIONS = {
    "ewas": {"test": "case"},
    "regions": {"test": "case", "permutations": 20, "max_gap": 5000},
    "factors": {"method": "pca", "k": 2},
    "select": {"by": "sd-b"},
    "cluster": {"method": "hierarchical", "k": 5, "top": 40},
    "embed": {"k": 2, "top": 500},
    "compare": {"case": "case"},
    "clocks": {},
    "cells": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("analysis_name", ANALYSIS_OPTIONS)
def test_exclusion_matches_explicit_probe_list(analysis_name, store, retained_ids):
    run_analysis, options = getattr(gpumeth, analysis_name), ANALYSIS_OPTIONS[analysis_name]
    actual = run_analysis(store, exclude_probes=EXCLUDED_MASKS, **options)
    pd.testing.assert_frame_equal(actual, run_analysis(store, probes=retained_ids, **options))
    assert not actual.equals(run_analysis(store, **options))


def test_exclusion_applies_in_memory(_source_cohort, retained_ids):
    betas, samples, _ = _source_cohort
    options = {"samples": samples, "exclude_probes": EXCLUDED_MASKS.split(",")}
    corrected = gpumeth.correct(betas, batch="plate", keep="case", **options)
    expected = gpumeth.correct(betas.loc[retained_ids], batch="plate", keep="case", samples=samples)
    pd.testing.assert_frame_equal(corrected, expected)
    audit = gpumeth.audit(before=betas, after=betas, batch="plate", **options)
    assert list(audit.index) == retained_ids and audit["poor_mapping"].any()


def test_exclusion_uses_probe_ids_of_bare_array(_source_cohort):
    betas = _source_cohort[0]
    matrix = load_cohort(betas.to_numpy(), {"exclude_probes": "snp,cross-reactive"}, betas.index)
    flags = compute_flags_for_ids(betas.index)
    expected = betas[~(flags["snp"] | flags["cross_reactive"])]
    assert list(matrix.probes.index) == list(expected.index)
    np.testing.assert_array_equal(matrix.read(slice(None)), expected.T)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["combat", "quantile"])
def test_correct_records_exclusion(method, store, retained_ids, cli, tmp_path):
    (path := tmp_path / "custom list.txt").write_text(f"{retained_ids[0]}\n")
    options = {"batch": "plate", "keep": "case"} if method == "combat" else {}
    gpumeth.correct(
        store, method=method, out="fixed", exclude_probes=[EXCLUDED_MASKS, path], **options
    )
    initial_layer = read_layer(store, "fixed")
    assert list(initial_layer.dropna().index) == retained_ids[1:]
    command = gpumeth.store.reader.Store(store).format_rebuild_command("fixed")
    assert f"--exclude-probes {EXCLUDED_MASKS} --exclude-probes '{path}'" in command
    assert cli(*shlex.split(command)[1:]).code == 0
    pd.testing.assert_frame_equal(read_layer(store, "fixed"), initial_layer)


def test_completing_command_repeats_exclusion(store, tmp_path):
    options = {"batch": "plate", "keep": "case", "save": tmp_path / "model", "out": "fixed"}
    gpumeth.correct(store, exclude_probes="snp", **options)
    command = gpumeth.store.reader.Store(store).format_rebuild_command("fixed", missing_only=True)
    assert "--apply" in command and "--exclude-probes snp" in command


def test_export_omits_excluded_probes(store, retained_ids, cli, tmp_path):
    output_path = tmp_path / "betas.csv"
    flags = ["--exclude-probes", "SNP", "--exclude-probes", f"cross_reactive,XY,{retained_ids[0]}"]
    assert cli("export", store, "--out", output_path, *flags).code == 0
    assert list(read_table(output_path).index) == retained_ids[1:]
    result = cli("export", store, "--out", output_path, "--exclude-probes", "snip")
    assert result.code == 2 and "'snip' is neither" in result.err and "poor-mapping" in result.err
    with pytest.raises(gpumeth.GpumethError, match="excludes all 2 probes"):
        gpumeth.export(store, output_path, probes=retained_ids[:2], exclude_probes=retained_ids[:2])


def test_results_flag_probes(store, _source_cohort, tmp_path):
    flags = compute_flags_for_ids(_source_cohort[0].index, "HM450")
    expected = flags[["snp", "cross_reactive", "poor_mapping"]]
    results = gpumeth.ewas(store, test="case", out=tmp_path / "e.csv")
    regions = gpumeth.regions(store, members=tmp_path / "m.csv", **ANALYSIS_OPTIONS["regions"])
    members = read_table(tmp_path / "m.csv")
    for table in (results, read_table(tmp_path / "e.csv"), members, gpumeth.select(store, top=300)):
        np.testing.assert_array_equal(table[expected.columns], expected.loc[table.index])
    is_sex_linked = results["chromosome"].isin(["chrX", "chrY"])
    np.testing.assert_array_equal(results["sex_chromosome"], is_sex_linked)
    np.testing.assert_array_equal(
        regions[FLAG_COLUMNS], members.groupby("region")[FLAG_COLUMNS].any()
    )
    assert regions[FLAG_COLUMNS].any().all()
    assert results.attrs["probe_masks"]["snp"] == ["HM450_EPIC"]


def test_ewas_tests_methylation_probes_only(_source_cohort):
    cpg_ids = list(_source_cohort[0].index[:300])
    non_cpg_ids = ["rs1019916", "ctl_21630339_STAINING", "nv-GRCh38-chr1-1-1-C-G_TC11", "rs264581"]
    betas, samples = make_cohort([*non_cpg_ids[:2], *cpg_ids, *non_cpg_ids[2:]])
    betas.loc[non_cpg_ids] = (betas.loc[non_cpg_ids] / 100 + 0.9 * samples["case"]).astype(
        np.float32
    )
    actual = gpumeth.ewas(betas, samples=samples, test="case")
    expected = gpumeth.ewas(betas.loc[cpg_ids], samples=samples, test="case")
    pd.testing.assert_frame_equal(actual, expected)
    assert set(gpumeth.select(betas, by="sd-b", top=300).index) == set(cpg_ids)
    lmm_result = gpumeth.ewas(
        betas, samples=samples, test="case", method="lmm", similarity_probes=non_cpg_ids
    )
    assert list(lmm_result.index) == cpg_ids
    np.testing.assert_allclose(
        lmm_result["fdr"], adjust_benjamini_hochberg(lmm_result["p"].to_numpy())
    )
    with pytest.raises(gpumeth.GpumethError, match="no CpG to test"):
        gpumeth.ewas(betas.loc[non_cpg_ids], samples=samples, test="case")


def test_unknown_mask_raises_and_is_not_flagged():
    betas, samples = make_cohort([f"cg9{number:07}" for number in range(2000)])
    assert not set(FLAG_COLUMNS) & set(gpumeth.ewas(betas, samples=samples, test="case"))
    with pytest.raises(gpumeth.GpumethError, match='`exclude_probes="snp"`: this mask is unknown'):
        gpumeth.ewas(betas, samples=samples, test="case", exclude_probes="snp")


@pytest.mark.slow
def test_merged_store_has_both_platforms_masks(data_directory, tmp_path):
    ids = {}
    for platform in ("EPIC", "EPICv2"):
        manifest = data_directory / f"real/thinned/{platform}.thinned_manifest.csv.gz"
        ids[platform] = load_manifest(manifest).probes.index
        import_cohort(
            *make_cohort(ids[platform]), tmp_path / platform, manifest=manifest, prefix=platform
        )
    gpumeth.merge([tmp_path / "EPIC", tmp_path / "EPICv2"], store=tmp_path / "merged")
    actual = gpumeth.ewas(tmp_path / "merged", test="case")
    epic_flags, epicv2_flags = (
        compute_flags_for_ids(ids[platform], platform)["cross_reactive"] for platform in ids
    )
    epicv2_flags = epicv2_flags.groupby(
        epicv2_flags.index.str.partition("_").get_level_values(0)
    ).any()
    expected = epic_flags[actual.index] | epicv2_flags[actual.index]
    # Thinned manifests are custom ones, so the platform is inferred from the shared CpGs.
    np.testing.assert_array_equal(actual["cross_reactive"], epic_flags[actual.index])
    np.testing.assert_array_equal(
        compute_flags_for_ids(actual.index, "EPIC+EPICv2")["cross_reactive"], expected
    )
    assert (expected != epic_flags[actual.index]).any() and not actual["snp"].hasnans


def test_downloaded_table_completes_snp_mask(
    data_directory, empty_cache, tmp_path, monkeypatch, caplog
):
    manifest = data_directory / "real/thinned/EPICv2.thinned_manifest.csv.gz"
    ids = load_manifest(manifest).probes.index
    store = import_cohort(*make_cohort(ids), tmp_path / "s", manifest=manifest)
    cpg_ids = ids[ids.str.startswith("c")]
    table_name = "EPICv2.hg38.mask.tsv.gz"
    tags = ["M_SNP_AFR_1pt,M_2extBase_SNPcommon_1pt", "M_SNP_AFR_1pt", "M_SNPcommon_1pt,M_nonuniq"]
    text = pd.DataFrame({"Probe_ID": ids[:3], "mask": "", "maskUniq": tags}).to_csv(
        sep="\t", index=False
    )
    content = gzip.compress(text.encode())
    with serve_mirror(tmp_path / "served", monkeypatch) as mirror:
        (mirror.directory / table_name).write_bytes(content)
        partial_result = gpumeth.ewas(store, test="case", exclude_probes="snp")
        assert partial_result["snp"].isna().all()
        shared_flags = compute_flags_for_ids(
            cpg_ids.str.replace("_.*", "", regex=True).unique(), "EPIC"
        )
        omitted_ids = cpg_ids.difference(partial_result.index).str.replace("_.*", "", regex=True)
        assert set(omitted_ids) == set(shared_flags.index[shared_flags["snp"]]) != set()
        assert '`exclude_probes="snp"`: this mask is unknown for' in caplog.text
        assert "SHA-256" in caplog.text
        monkeypatch.setitem(lists._SESAME_SHA256, "EPICv2", hashlib.sha256(content).hexdigest())
        result = gpumeth.ewas(store, test="case", exclude_probes="snp")
    assert list(cpg_ids.difference(result.index)) == [ids[0], ids[2]]
    assert result.attrs["probe_masks"]["snp"] == [table_name] and not result["snp"].hasnans


def test_mouse_snp_mask_ignores_wild_derived_strains(tmp_path):
    tags = ["M_SPRET_EiJ,M_2extBase_PWK_PhJ", "M_1baseSwitchDBA_2J", "M_nonuniq", "M_mapping"]
    pd.DataFrame({"Probe_ID": list("abcd"), "maskUniq": tags}).to_csv(tmp_path / "m", sep="\t")
    actual = lists.get_sesame_table("MM285").parse(tmp_path / "m").set_index("probe_id")
    assert actual.T.to_dict("list") == {
        "b": [True, False, False],
        "c": [False, True, True],
        "d": [False, False, True],
    }


def test_pipeline_tracks_exclusion_files(store, retained_ids, tmp_path):
    path = tmp_path / "study.toml"
    path.write_text('store = "s"\n[select]\nout = "o.csv"\nexclude_probes = "snp, custom.txt"\n')
    with pytest.raises(gpumeth.GpumethError, match=r"custom\.txt'` is neither an existing file"):
        gpumeth.run_pipeline(path, check=True)
    for excluded_count, expected_status in ((1, "done"), (None, "unchanged"), (2, "done")):
        if excluded_count:
            (tmp_path / "custom.txt").write_text("\n".join(retained_ids[:excluded_count]))
        assert gpumeth.run_pipeline(path).loc["select", "status"] == expected_status
    assert not read_table(tmp_path / "o.csv").index.isin(retained_ids[:2]).any()
