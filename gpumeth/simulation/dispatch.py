"""Construction of a `SimulationDesign` from a study type and the user's options."""

from dataclasses import fields
from typing import Any

from gpumeth.errors import GpumethError
from gpumeth.registry import format_flag
from gpumeth.simulation.base import SimulationDesign
from gpumeth.simulation.batches import BatchDesign
from gpumeth.simulation.groups import GroupDesign
from gpumeth.simulation.mixtures import MixtureDesign
from gpumeth.simulation.replicates import ReplicateDesign
from gpumeth.simulation.subtypes import SubtypeDesign

STUDY_DESIGNS: dict[str, type[SimulationDesign]] = {
    "subtypes": SubtypeDesign,
    "batches": BatchDesign,
    "groups": GroupDesign,
    "mixtures": MixtureDesign,
    "replicates": ReplicateDesign,
}


def check_simulation_options(
    study_type: str, user_options: dict[str, Any], applicable_names: list[str]
) -> None:
    for name in user_options:
        if name not in applicable_names:
            raise GpumethError(f"{format_flag(name)} does not apply to {study_type}.")


def create_simulation_design(
    study_type: str, user_options: dict[str, Any], memory_bytes: int
) -> SimulationDesign:
    check_simulation_options(
        study_type, user_options, [field.name for field in fields(STUDY_DESIGNS[study_type])]
    )
    if study_type == "mixtures":
        for table, size in (("profiles", "probes"), ("fractions", "samples")):
            if table in user_options and size in user_options:
                raise GpumethError(f"--{table} determines the {size}. Omit --{size}.")
    return STUDY_DESIGNS[study_type](memory=memory_bytes, **user_options)
