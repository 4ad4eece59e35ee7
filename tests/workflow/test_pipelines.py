"""Pipeline files, run as a single job and as job arrays."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

import gpumeth
from gpumeth.ingest import job_array
from gpumeth.store.metadata import is_store
from support import (
    ROOT,
    assert_same_stores,
    edit_idat,
    install_fake_sbatch,
    read_table,
    snapshot_files,
)

IMPORT_STEPS = """store = "study.zarr"
[import]
inputs = ["idat"]
samples = "idat/samples.csv"
manifest = "idat/manifest.csv"
shard-samples = 8
[normalize]
"""
ANALYSIS_STEPS = """[qc]
[correct]
batch = "sex"
keep = "none"
[factors]
method = "pca"
k = 2
out = "factors.csv"
[[ewas]]
test = "case"
factors = "factors.csv"
out = "case.csv"
[[ewas]]
test = "age"
out = "age.csv"
"""


@pytest.fixture
def write_pipeline(study, tmp_path):
    def write_file(text, name="p.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_file


def run_and_list_steps(path):
    table = gpumeth.run_pipeline(path)
    return list(table.index[table["status"] == "done"])


@pytest.mark.slow
def test_cohort_example_matches_equivalent_commands(tmp_path, cli):
    gpumeth.simulate(samples=24, probes=3000, idat=tmp_path / "idat")
    result = cli("run", shutil.copy(ROOT / "docs/examples/cohort.toml", tmp_path))
    assert result.code == 0 and "report     done" in result.out
    store, results_directory = tmp_path / "expected", tmp_path / "results"
    import_options = {
        "samples": tmp_path / "idat/samples.csv",
        "manifest": tmp_path / "idat/manifest.csv",
    }
    gpumeth.run(tmp_path / "idat", store=store, **import_options)
    gpumeth.correct(store, batch="slide", keep="case + age")
    assert_same_stores(tmp_path / "cohort.zarr", store)
    model_options = {"model": "case + age", "test": "case"}
    gpumeth.factors(store, out=tmp_path / "f.csv", **model_options)
    ewas_inputs = {"factors": tmp_path / "f.csv", "probes": results_directory / "good_probes.csv"}
    gpumeth.ewas(store, batch="slide", out=tmp_path / "e.csv", **model_options, **ewas_inputs)
    assert read_table(results_directory / "case.csv").equals(read_table(tmp_path / "e.csv"))
    assert "case.csv" in (results_directory / "report.html").read_text()


@pytest.mark.slow
def test_pipeline_reruns_only_stale_steps(write_pipeline, study, tmp_path):
    text = IMPORT_STEPS + ANALYSIS_STEPS.replace("[correct]", "[correct]\noverwrite = true")
    dependent_steps = ["correct", "factors", "ewas", "ewas"]
    assert run_and_list_steps(write_pipeline(text)) == ["import", "qc", *dependent_steps]
    assert run_and_list_steps(write_pipeline(text + "[resources]\nworkers = 1\n")) == []
    text = text.replace("k = 2", "k = 1")
    assert run_and_list_steps(write_pipeline(text)) == ["factors", "ewas"]
    (tmp_path / "age.csv").unlink()
    assert run_and_list_steps(write_pipeline(text)) == ["ewas"] and (tmp_path / "age.csv").exists()

    previous_result, sheet = read_table(tmp_path / "age.csv"), read_table(study.sheet)
    sheet.assign(age=sheet["age"][::-1].to_numpy(), unused=1).to_csv(study.sheet)
    assert run_and_list_steps(write_pipeline(text)) == ["ewas"]
    assert not read_table(tmp_path / "age.csv").equals(previous_result)

    gpumeth.samples(study.store, exclude=study.ids[0])
    assert run_and_list_steps(write_pipeline(text)) == ["qc", *dependent_steps]
    noob_text = text.replace("[normalize]", '[normalize]\nmethod = "noob"')
    assert run_and_list_steps(write_pipeline(noob_text))[-4:] == dependent_steps
    run_and_list_steps(write_pipeline(text))
    assert gpumeth.info(study.store)["layers"]["beta"]["method"] == "gmqn+bmiq"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("[correct]", "[corect]", "Did you mean correct"),
        ('keep = "none"', 'kepe = "none"', "Did you mean keep"),
        ('keep = "none"', "", "can remove any effect"),
        ('keep = "none"', "keep = 3", "keep cannot be 3. Give a string"),
        ('"pca"', '"pcb"', "`method` cannot be 'pcb'"),
        ('test = "age"', 'test = "aeg"', "test names aeg"),
        ('test = "age"', 'test = "age"\nlayer = "nope"', "No earlier step makes the layer nope"),
        ('"age.csv"', '"age.docx"', "age.docx must end in"),
        ('"age.csv"', '"case.csv"', "would both write case.csv"),
        ('out = "age.csv"', "", "needs out"),
        ('factors = "factors.csv"', 'factors = "f.csv"', "f.csv, which does not exist"),
        ('["idat"]', '["idats"]', "idats, which does not exist"),
        ("[normalize]", '[normalize]\nmethod = "gmqm"', "gmqm"),
        ("[qc]", "[qc]\nmin_detection = 80", "`min_detection`"),
        ("[qc]", '[resources]\nmemory = "4"', "with its unit"),
        ("[qc]", "[qc", "is not TOML"),
        ('store = "study.zarr"', "", "must begin with"),
    ],
)
def test_pipeline_rejects_invalid_config_before_running(
    old_text, new_text, expected_message, write_pipeline, study, cli
):
    path = write_pipeline((IMPORT_STEPS + ANALYSIS_STEPS).replace(old_text, new_text))
    result = cli("run", path)
    assert result.code == 2 and expected_message in result.err and "p.toml" in result.err
    assert not study.store.exists()


def test_check_accepts_bom_and_crlf_without_running(write_pipeline, study, cli):
    path = write_pipeline("")
    text = (IMPORT_STEPS + ANALYSIS_STEPS).replace("[qc]", "[QC]").replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    result = cli("run", path, "--check")
    assert result.code == 0 and result.out.count("checked") == 7 and not study.store.exists()
    assert "Omit the other arguments" in cli("run", path, "--store", "other").err


@pytest.mark.slow
def test_pipeline_writes_json_logs_and_summary(write_pipeline, study, cli, tmp_path):
    study.get_idat_path(3).write_bytes(b"")
    summary_path = tmp_path / "summary.json"
    path = write_pipeline(IMPORT_STEPS + ANALYSIS_STEPS)
    result = cli("run", path, "--log-format", "json", "--summary", summary_path)
    lines = [json.loads(line) for line in result.err.splitlines()]
    assert result.code == 3 and any(study.ids[3] in line["message"] for line in lines)
    assert {"time", "level", "message"} <= set.intersection(*map(set, lines))
    steps = {step["step"]: step for step in json.loads(summary_path.read_text())["steps"]}
    assert {"run", "qc", "correct", "factors", "ewas", "run_pipeline"} <= steps.keys()
    first_pass = steps["run"]["passes"][0]
    assert first_pass["count"] == 14 and first_pass["per_second"] > 0
    assert first_pass["peak_memory"] > 10**7
    result = cli("verify", tmp_path / "none", "--log-format", "json", "--summary", summary_path)
    assert json.loads(result.err.splitlines()[-1])["level"] == "error"
    assert not json.loads(summary_path.read_text())["steps"][0]["finished"]


def build_reference_store(write_pipeline, text):
    path = write_pipeline(text.replace("study.zarr", "single_job.zarr"), "single_job.toml")
    gpumeth.run_pipeline(path)
    return path.with_name("single_job.zarr")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gmqn+bmiq", "dasen"])
def test_array_tasks_in_any_order_match_single_run(method, write_pipeline, study, cli):
    study.get_idat_path(2, "Red").unlink()
    edit_idat(study.get_idat_path(9), means=lambda means: means * 0)
    edit_idat(study.get_idat_path(9, "Red"), means=lambda means: means * 0)
    path = write_pipeline(text := f'{IMPORT_STEPS}method = "{method}"\n[qc]\n')
    assert "14 samples in 2 shards" in cli("jobs", "plan", path).out
    assert "6 samples done" in cli("jobs", "part", path, 2, "--of", 3).out
    premature_result = cli("jobs", "finalise", path)
    assert premature_result.code == 2 and "not processed 8 samples" in premature_result.err
    gpumeth.plan_parts(path)
    assert [gpumeth.run_part(path, number, of=3) for number in (3, 2, 1, 1)] == [0, 0, 8, 0]
    assert cli("jobs", "finalise", path).code == 3
    assert_same_stores(study.store, build_reference_store(write_pipeline, text))
    assert not list((study.store / ".gpumeth/shelves").iterdir())


@pytest.mark.slow
def test_array_tasks_append_samples_and_rebuild_layer(write_pipeline, study, monkeypatch):
    initial_paths = [study.get_idat_path(number) for number in range(5)]
    gpumeth.run(
        initial_paths, store=study.store, manifest=study.manifest, shard_samples=8, qc=False
    )
    for text, sample_count in (
        (IMPORT_STEPS, 9),
        ('store = "study.zarr"\n[normalize]\nmethod = "noob"\n', 14),
    ):
        assert gpumeth.plan_parts(path := write_pipeline(text))["samples"] == sample_count
        assert sum(gpumeth.run_part(path, number, of=2) for number in (2, 1)) == sample_count
        assert (gpumeth.finalise_parts(path)["status"] == "unchanged").all()
        assert_same_stores(study.store, build_reference_store(write_pipeline, text))


def test_store_change_invalidates_and_erases_array_tasks(write_pipeline, study):
    gpumeth.plan_parts(path := write_pipeline(IMPORT_STEPS))
    gpumeth.run_part(path, 1, of=1)
    sample_bytes = gpumeth.open(study.normalized_store)["meth"][:16, 2].to_numpy().tobytes()
    assert sample_bytes in b"".join(snapshot_files(study.store).values())
    gpumeth.samples(study.store, remove=study.ids[2])
    content = b"".join(snapshot_files(study.store).values())
    assert sample_bytes not in content and study.ids[2].encode() not in content
    with pytest.raises(gpumeth.GpumethError, match="changed since it was planned"):
        gpumeth.run_part(path, 1, of=1)


@pytest.mark.slow
def test_finalise_recomputes_missing_pending_shard(write_pipeline, study):
    gpumeth.plan_parts(path := write_pipeline(IMPORT_STEPS))
    gpumeth.run_part(path, 1, of=1)
    shard_pattern = f".gpumeth/shelves/*/{job_array._PENDING_FILES_NAME}/1.meth.shard"
    next(study.store.glob(shard_pattern)).unlink()
    gpumeth.finalise_parts(path)
    assert_same_stores(study.store, build_reference_store(write_pipeline, IMPORT_STEPS))


@pytest.mark.slow
@pytest.mark.parametrize("slurm_mode", ["fake", "real"])
def test_slurm_scripts_run_pipeline(slurm_mode, write_pipeline, study, cli, tmp_path, monkeypatch):
    if slurm_mode == "fake":
        install_fake_sbatch(tmp_path, monkeypatch)
    elif not os.environ.get("GPUMETH_TEST_SLURM"):
        pytest.skip("set GPUMETH_TEST_SLURM to submit jobs")
    path = write_pipeline(IMPORT_STEPS, "it's $(touch x) 100%.toml")
    script_directory = tmp_path / "my jobs"
    options = ("--out", script_directory, "--parts", 2, "--directive=--comment=test")
    assert cli("jobs", "slurm", path, *options).code == 0 and not is_store(study.store)
    part_script = (script_directory / "part.sbatch").read_text()
    assert re.search(r"--mem=\d+M\n#SBATCH --time=\d+\n", part_script)
    last_job_id = subprocess.check_output([script_directory / "submit.sh"], text=True).strip()
    if slurm_mode == "fake":
        submissions = (script_directory / "submitted").read_text()
        assert re.findall(r"afterok:\S+", submissions) == ["afterok:1", "afterok:2"]
    while slurm_mode == "real" and subprocess.check_output(["squeue", "-h", "-j", last_job_id]):
        time.sleep(1)
    assert_same_stores(study.store, build_reference_store(write_pipeline, IMPORT_STEPS))
    assert not list(tmp_path.rglob("x"))


def test_slurm_directive_rejects_newline(write_pipeline, cli, tmp_path):
    result = cli(
        "jobs", "slurm", write_pipeline(IMPORT_STEPS), "--out", tmp_path, "--directive=-A a\nrm x"
    )
    assert result.code == 2 and "--directive cannot" in result.err
