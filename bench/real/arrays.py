"""The real arrays, imported on first use."""

import gzip
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import gpumeth
from gpumeth.io.manifest.model import ProbeCode

DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data"
_HM27, _HM450 = (f"manifests/{name}.illumina_layout.csv.gz" for name in ("HM27", "HM450"))
# Each set's input directory and manifest.
ARRAY_SETS = {
    "27K": ("idat/HM27", _HM27),
    "27K titration": ("idat/HM27_titration", _HM27),
    "450K thinned": ("real/thinned/HM450", "real/thinned/HM450.thinned_manifest.csv.gz"),
    "450K": ("real/idat/HM450", _HM450),
    "EPIC v1 thinned": ("real/thinned/EPIC", "real/thinned/EPIC.thinned_manifest.csv.gz"),
    "EPIC v1": ("real/idat/EPIC", "real/manifests/EPIC.ordering.tsv.gz"),
    "EPIC v2 thinned": ("real/thinned/EPICv2", "real/thinned/EPICv2.thinned_manifest.csv.gz"),
    "EPIC v2": ("real/idat/EPICv2", "real/manifests/EPICv2.ordering.tsv.gz"),
    "mouse thinned": ("real/idat/MM285", "real/thinned/MM285.thinned_manifest.csv.gz"),
    "mouse": ("real/idat/MM285", "manifests/MM285.ordering.tsv.gz"),
    "Mammal40": ("real/idat/Mammal40", "manifests/Mammal40.ordering.tsv.gz"),
}
REPLICATE_SETS = {"v1": "EPIC v1 thinned", "v2": "EPIC v2 thinned"}
_ATTENUATION_THRESHOLD, _ATTENUATION_FACTOR = 300, 0.6


@dataclass
class RealArrays:
    work_directory: Path
    _stores: dict[str, Path] = field(default_factory=dict)
    _datasets: dict[str, xr.Dataset] = field(default_factory=dict)

    def get_store(self, name: str) -> Path:
        """Return the store of set `name`, creating it with `run` and default options."""
        if name not in self._stores:
            inputs, manifest = (DATA_DIRECTORY / path for path in ARRAY_SETS[name])
            store = self.work_directory / f"{name.replace(' ', '-')}.zarr"
            gpumeth.run(inputs, store=store, manifest=manifest, report=False, device="cpu")
            self._stores[name] = store
        return self._stores[name]

    def load_dataset(self, name: str) -> xr.Dataset:
        if name not in self._datasets:
            self._datasets[name] = gpumeth.open(self.get_store(name)).load()
        return self._datasets[name]

    def load_replicates(self, name: str) -> xr.Dataset:
        """Return the technical replicates of the cell line GM12878 in a set."""
        data, samples = self.load_dataset(name), read_samples()
        replicate_ids = samples.index[samples["donor"] == "NA12878"]
        return data.sel(sample=data.indexes["sample"].intersection(replicate_ids).to_numpy())

    def load_tissues(self) -> xr.Dataset:
        """Return the signals of 36 placentas and 34 cord bloods, with the coordinate `tissue`."""
        if "tissues" not in self._datasets:
            directory = DATA_DIRECTORY / "matrices/funtoonorm_HM450"
            store = self.work_directory / "tissues.zarr"
            gpumeth.import_arrays(
                meth=directory / "methylated.csv.gz",
                unmeth=directory / "unmethylated.csv.gz",
                samples=directory / "samples.csv.gz",
                manifest=DATA_DIRECTORY / _HM450,
                store=store,
            )
            data = gpumeth.open(store)
            self._datasets["tissues"] = data.isel(probe=data["probe_imported"].to_numpy()).load()
        return self._datasets["tissues"]


def copy_real_array(name: str, directory: Path, count: int, *, compressed: bool = False) -> None:
    """Write `count` copies of the one IDAT pair in set `name`, on slides of eight."""
    directory.mkdir()
    for source in (DATA_DIRECTORY / ARRAY_SETS[name][0]).glob("*.idat.gz"):
        content, suffix = source.read_bytes(), source.name.split("_")[-1]
        if not compressed:
            content, suffix = gzip.decompress(content), suffix.removesuffix(".gz")
        for index in range(count):
            sample_id = f"{9_000_000_000 + index // 8}_R0{index % 8 + 1}C01"
            (directory / f"{sample_id}_{suffix}").write_bytes(content)


def read_samples() -> pd.DataFrame:
    return pd.read_csv(DATA_DIRECTORY / "real/samples.csv", index_col=0)


def select_signals(data: xr.Dataset) -> xr.Dataset:
    """Return what a signal table holds: M and U, with no controls, flags or out-of-band signals."""
    signals = data[["meth", "unmeth"]]
    return signals.drop_vars(
        [name for name in signals.coords if name not in (*signals.dims, "probe_code")]
    )


def has_code(data: xr.Dataset, code: int) -> np.ndarray:
    return (data["probe_code"].to_numpy() & code) > 0


def find_autosomal_cpgs(data: xr.Dataset) -> np.ndarray:
    is_autosomal = data["probe_chromosome"].to_pandas().str.fullmatch(r"chr\d+").to_numpy(bool)
    return is_autosomal & data.indexes["probe"].str.startswith("cg")


def attenuate_red_channel(data: xr.Dataset) -> xr.Dataset:
    """Return `data` with the red gain reduced by 40% above an intensity of 300."""

    def attenuate_signals(signals: xr.DataArray, is_red: np.ndarray | bool) -> xr.DataArray:
        values = signals.to_numpy()
        reduced = np.rint(
            _ATTENUATION_THRESHOLD + _ATTENUATION_FACTOR * (values - _ATTENUATION_THRESHOLD)
        )
        is_attenuated = np.reshape(is_red, (-1, 1)) & (values > _ATTENUATION_THRESHOLD)
        return signals.copy(data=np.where(is_attenuated, reduced, values))

    is_red, is_type1 = has_code(data, ProbeCode.RED), has_code(data, ProbeCode.TYPE_I)
    is_red_by_layer = {"meth": is_red, "unmeth": is_red | ~is_type1, "control_red": True}
    is_red_by_layer |= dict.fromkeys(("oob_meth", "oob_unmeth"), ~is_red[is_type1])
    data = data.assign(
        {
            name: attenuate_signals(data[name], mask)
            for name, mask in is_red_by_layer.items()
            if name in data
        }
    )
    # The monotone map would read the unattenuated background from these coordinates.
    data = data.drop_vars([name for name in data.coords if str(name).startswith("oob_")])
    return data.assign(beta_raw=data["meth"] / (data["meth"] + data["unmeth"]))
