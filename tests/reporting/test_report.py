"""The report, in a real browser, and its figures."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth import figures
from gpumeth.io.tables.results import read_result_table
from support import edit_idat, read_layer, require_dependency, to_betas

INJECTION_PAYLOAD = "</script><img src=x onerror=\"document.title='ran'\">$\\frac$"
# Sorts, searches and recolours as a user would, then writes the observed state to the page body.
_INSPECTION_SCRIPT = """<script>
const container = document.querySelector(".table"), state = {};
const queryAll = (selector) => [...document.querySelectorAll(selector)];
const tableBody = container.querySelector("tbody");
const getIds = () => [...tableBody.rows].map((row) => row.cells[0].textContent);
const colourSelect = queryAll("#scatter select")[2];
state.initial = getIds();
container.querySelector("th button").click();
container.querySelector("th button").click();
state.descending = getIds();
container.querySelector("input").value = "ONERROR";
container.querySelector("input").dispatchEvent(new Event("input"));
state.matches = getIds();
state.fills = {};
for (const option of colourSelect.options) {
  colourSelect.value = option.value;
  colourSelect.dispatchEvent(new Event("change", { bubbles: true }));
  state.fills[option.value] = queryAll("circle").map((dot) => dot.getAttribute("fill"));
}
state.alerts = queryAll(".alert").map((element) => element.textContent);
state.headings = queryAll("h2, h3").map((heading) => heading.textContent);
state.methods = document.querySelector("#methods + p").textContent;
onload = () => {
  state.widths = [...document.images].map((image) => image.naturalWidth);
  state.title = document.title;
  document.body.textContent = JSON.stringify(state);
};
</script></body>"""


def inspect_in_browser(report_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    require_dependency(browser, "Chromium")
    instrumented_path = report_path.with_name("read.html")
    instrumented_path.write_text(report_path.read_text().replace("</body>", _INSPECTION_SCRIPT))
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    options = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in disabled_features)]
    options.append(f"--user-data-dir={report_path.parent / 'profile'}")
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    result = subprocess.run(
        [browser, *options, "--dump-dom", instrumented_path.as_uri()],
        capture_output=True,
        text=True,
        timeout=90,
    )
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", result.stdout, re.S)[1]))


@pytest.mark.slow
@pytest.mark.browser
def test_run_report_lists_failures_first(study, enabled_reports, cli, tmp_path):
    study.get_idat_path(3).write_bytes(b"")
    for channel in ("Grn", "Red"):
        edit_idat(study.get_idat_path(5, channel), means=lambda means: means // 30)
    assert cli(*study.run_arguments, "--samples", study.sheet).code == 3
    report_path = tmp_path / "study.report.html"
    page_state = inspect_in_browser(report_path)
    assert set(page_state["initial"][:2]) == {study.ids[3], study.ids[5]}
    assert page_state["descending"] == sorted(study.ids, reverse=True)
    assert "1 sample could not be imported" in page_state["alerts"][0]
    assert any(
        "failed quality control" in text and study.ids[5] in text for text in page_state["alerts"]
    )
    assert {"Controls by slide", "Signals against the reference"} < set(page_state["headings"])
    assert "GMQN (Xiong et al. 2022) and then BMIQ" in page_state["methods"]
    assert not re.search(r"(src|href)=.?(?!data:|#|\"|')", report_path.read_text())
    gpumeth.samples(study.store, remove=study.ids[5])
    assert not report_path.exists()


@pytest.mark.slow
@pytest.mark.browser
def test_report_shows_results_and_escapes_names(cohort, cli, tmp_path):
    id_mapping = {cohort.samples.index[0]: INJECTION_PAYLOAD}
    samples = cohort.samples.rename(id_mapping).assign(
        **{INJECTION_PAYLOAD: [INJECTION_PAYLOAD, "plain"] * 30}
    )
    cohort.betas.rename(columns=id_mapping).to_parquet(tmp_path / "betas.parquet")
    store, report_path = tmp_path / "s", tmp_path / "page.html"
    gpumeth.import_arrays(tmp_path / "betas.parquet", store=store, samples=samples)
    gpumeth.correct(store, batch="slide", keep="case", protect=False)
    gpumeth.ewas(store, test="case", out=tmp_path / "hits.csv")
    gpumeth.cluster(store, method="kmeans", k=3, out=tmp_path / "kinds.parquet")
    result_arguments = ("--results", tmp_path / "hits.csv", "--results", tmp_path / "kinds.parquet")
    result = cli("report", store, "--out", report_path, "--probe", "sim0007", *result_arguments)
    assert result.code == 0
    page_state = inspect_in_browser(report_path)
    assert page_state["matches"] == [INJECTION_PAYLOAD]
    assert page_state["title"] == "s: gpumeth report"
    assert len(page_state["widths"]) == 7
    assert min(page_state["widths"]) >= 500
    for name in ("slide", INJECTION_PAYLOAD):
        fill_codes = pd.factorize(np.array(page_state["fills"][name]))[0]
        assert (fill_codes == pd.factorize(samples[name])[0]).all()
    assert len(set(page_state["fills"]["cluster"])) == 3
    assert any("Samples differ by slide" in text for text in page_state["alerts"])
    assert (
        "corrected by ComBat (Johnson et al. 2007), for slide, keeping case"
        in page_state["methods"]
    )
    (tmp_path / "empty.csv").touch()
    assert "is empty" in cli("report", store, "--results", tmp_path / "empty.csv").err


@pytest.mark.parametrize(
    "serialize",
    [
        lambda table: table.to_csv(),
        lambda table: table.to_csv(sep=";", decimal=","),
        lambda table: "My hits\n\n" + table.to_csv(sep="\t"),
        lambda table: table.reset_index().iloc[:, ::-1].to_csv(index=False),
        lambda table: table.reset_index().rename(columns=str.upper).to_csv(index=False),
    ],
)
def test_read_result_accepts_spreadsheet_variants(serialize, tmp_path):
    columns = {"p": [1e-7, 0.5], "log10_p": [-7, -0.301], "fdr": [2e-7, 0.5]}
    columns |= {"chromosome": ["chr1", None], "position": [1000, np.nan]}
    expected = pd.DataFrame(columns, pd.Index(["007", "cg2"], name="probe_id"))
    (path := tmp_path / "hits.csv").write_text(serialize(expected))
    pd.testing.assert_frame_equal(read_result_table(path), expected, check_like=True)


@pytest.mark.slow
def test_report_validates_edge_case_results(study, cli, tmp_path):
    (path := tmp_path / "table.csv").write_text("factor,column,r2\nsv1,slide,0.5\nsv1,age,0.1\n")
    assert read_result_table(path)["column"].tolist() == ["slide", "age"]
    path.write_text("probe_id,p,log10_p,fdr\ncg1,0.1,(1),0.1\n")
    result = cli("report", study.normalized_store, "--results", path)
    assert result.code == 2 and "log10_p" in result.err and "(1)" in result.err
    path.write_text("probe_id,p,log10_p,fdr\n")
    assert cli("report", study.normalized_store, "--results", path).code == 0


@pytest.mark.slow
def test_figures_plot_stored_values(study):
    store = study.normalized_store
    with pytest.raises(gpumeth.GpumethError, match="two slides of three samples"):
        figures.correction_shares(store)
    gpumeth.samples(store, update=pd.DataFrame({"run": ["a", "b"] * 7}, study.ids))
    gpumeth.correct(store, batch="run", keep="none", protect=False)
    dataset = gpumeth.open(store)
    uncorrected, corrected = (read_layer(store, name) for name in ("beta", "beta_combat"))
    is_autosomal = ~dataset["probe_chromosome"].isin(["chrX", "chrY"]).to_numpy()
    is_autosomal_cpg = is_autosomal & ~uncorrected.index.str.startswith("rs")
    design, channel = (dataset[name].to_numpy() for name in ("probe_design", "probe_channel"))

    curves = figures.beta_densities(store).axes[1].collections[1].get_segments()
    expected = np.histogram(
        uncorrected[is_autosomal_cpg & (design == "II")].iloc[:, 0].dropna(), 50, (0, 1), True
    )[0]
    np.testing.assert_allclose(curves[0][:, 1], expected, atol=0.02)

    meth, unmeth = (read_layer(store, name) for name in ("meth", "unmeth"))
    green_means = pd.concat(
        [meth[is_autosomal_cpg & (channel != "Red")], unmeth[is_autosomal_cpg & (channel == "Grn")]]
    ).mean()
    plotted_means = figures.signals_by_place(store).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(plotted_means, green_means, 1e-5)

    differences = (corrected - uncorrected)[is_autosomal_cpg]
    difference_ranges = (differences.max(axis=1) - differences.min(axis=1)).dropna()
    bars = figures.correction_shares(store).axes[0].containers
    assert bars[0][0].get_width() == pytest.approx((difference_ranges < 0.01).mean())
    assert bars[2][0].get_width() == pytest.approx((difference_ranges > 0.1).mean())

    probe = uncorrected.index[100]
    subplots = figures.probes_by_slide(store, probe=probe).axes
    for axes, values in zip(subplots, (uncorrected, corrected), strict=True):
        np.testing.assert_array_equal(axes.lines[0].get_ydata(), values.loc[probe])
    assert len(figures.pca(store, colour="run").axes[0].collections[0].get_offsets()) == 14


@pytest.mark.slow
@pytest.mark.parametrize("sample_count", [1, 2])
def test_report_supports_one_or_two_arrays(sample_count, study, enabled_reports, tmp_path):
    files = [
        study.get_idat_path(index, channel)
        for index in range(sample_count)
        for channel in ("Grn", "Red")
    ]
    gpumeth.run(files, store=study.store, manifest=study.manifest)
    assert "Nothing was found." in (tmp_path / "study.report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("effect", [0, 1])
def test_report_detects_slide_effects_missed_by_pca(effect, tmp_path):
    rng, ids = np.random.default_rng(0), [f"s{index}" for index in range(800)]
    m_values = rng.normal(size=(300, 800)) + effect * rng.normal(size=(300, 100)).repeat(8, axis=1)
    probes = pd.Index(map("cg{:08}".format, range(300)), name="probe_id")
    pd.DataFrame(to_betas(m_values), probes, ids).to_parquet(tmp_path / "betas.parquet")
    samples = pd.DataFrame({"slide": np.arange(800) // 8}, ids)
    gpumeth.import_arrays(tmp_path / "betas.parquet", store=tmp_path / "s", samples=samples)
    assert ("slide explains a third" in gpumeth.report(tmp_path / "s").read_text()) == bool(effect)
