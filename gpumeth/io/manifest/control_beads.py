"""The type and name of each control bead, by chip and address, independent of the manifest."""

from functools import cache
from pathlib import Path

import pandas as pd

MOUSE_CHIP, MAMMAL_CHIP = "MM285", "Mammal40"

# The first chip whose addresses are all present is the match. EPIC v2 has the controls of EPIC.
_SIGNATURE_ADDRESSES = {
    "HM27": {5270706, 5290048},
    "MSA": {18792480, 56690399},
    MOUSE_CHIP: {84683449, 41808299},
    "HM450": {22711390, 46651360},
    "EPIC": {65735497, 50611399},
    MAMMAL_CHIP: {70664314, 12719506, 13792480},
}
# A chip's rows in beads.csv list only its differences from these chips.
_PARENT_CHIPS = {"EPIC": ["HM450"], MOUSE_CHIP: ["EPIC", "HM450"], MAMMAL_CHIP: ["EPIC", "HM450"]}
# These types bind human DNA, so they read background on other species. Mammal40's only conversion
# II bead binds a sequence that other mammals have too.
_HUMAN_TYPES = ("BISULFITE", "SPECIFICITY", "NON-POLYMORPHIC")
_CONSERVED_ADDRESS = 70664314


@cache
def _load_beads(chip: str) -> pd.DataFrame:
    """Return `type` and `name` by address. A name with `{}` is numbered from 1."""
    table = pd.read_csv(Path(__file__).parent / "data/beads.csv", keep_default_na=False)
    beads: dict[int, tuple[str, str]] = {}
    for source in [chip, *_PARENT_CHIPS.get(chip, [])]:
        for _, bead_type, name, addresses in table[table["chip"] == source].to_numpy():
            for number, address in enumerate(map(int, addresses.split()), 1):
                is_human_only = (
                    chip in (MOUSE_CHIP, MAMMAL_CHIP)
                    and source != chip
                    and bead_type.startswith(_HUMAN_TYPES)
                    and address != _CONSERVED_ADDRESS
                )
                suffix = "_HSA" if is_human_only else ""
                beads.setdefault(address, (bead_type, name.format(number) + suffix))
    return pd.DataFrame(list(beads.values()), list(beads), ["type", "name"], dtype="str")


def _get_addresses(controls: pd.DataFrame) -> pd.Index:
    if "control_address" in controls:
        return pd.Index(controls["control_address"])
    digits = controls.index.astype("str").str.removeprefix("ctl_")
    return pd.Index(pd.to_numeric(digits.to_series(), errors="coerce"))


def identify_chip(controls: pd.DataFrame) -> str:
    """Return the name of the chip that has these control addresses, or "" if none has."""
    addresses = set(_get_addresses(controls).tolist())
    return next(
        (chip for chip, signature in _SIGNATURE_ADDRESSES.items() if signature <= addresses), ""
    )


def complete_controls(controls: pd.DataFrame) -> pd.DataFrame:
    """Return `controls` with `control_type` and `control_name` in Illumina's spelling.

    A known bead takes the name in beads.csv, and its type too if the manifest states none.
    """
    if not len(controls):
        return controls
    text = controls.reindex(columns=["control_type", "control_name"], fill_value="").astype("str")
    types, names = text["control_type"], text["control_name"]
    # SeSAMe writes BISULFITE_CONVERSION_I, but NORM_A has its underscore in Illumina's files too.
    types = types.where(types.str.fullmatch("NORM_[ACGT]"), types.str.replace("_", " "))
    if chip := identify_chip(controls):
        known_beads = _load_beads(chip).reindex(_get_addresses(controls), fill_value="")
        known_beads = known_beads.set_axis(controls.index)
        types = types.where(types != "", known_beads["type"])
        names = known_beads["name"].where(known_beads["name"] != "", names)
    return controls.assign(control_type=types, control_name=names)
