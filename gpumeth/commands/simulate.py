"""`gpumeth simulate`."""

from typing import TYPE_CHECKING, Annotated, Any, Unpack

from gpumeth.arguments import as_path, as_store, as_table, make_engine, parse_table_path
from gpumeth.commands.declaration import command
from gpumeth.errors import GpumethError, format_count, validate_choice
from gpumeth.options import (
    RESOURCE_OPTIONS,
    TABLE_FILE,
    DataFrame,
    EngineOptions,
    InputFile,
    Option,
    OutputFile,
    Table,
)
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from gpumeth.engine.executor import Engine


_IDAT_FILES = ("manifest.csv", "samples.csv", "truth.parquet", "simulation.json")


class SimulationOptions(EngineOptions, total=False):
    """The options of all simulations. Each `kind` has its own defaults and rejects the others."""

    samples: Annotated[int | None, Option("The number of samples. Each kind has a default.")]
    probes: Annotated[int | None, Option("The number of probes. Each kind has a default.")]
    seed: Annotated[int, Option("The random seed.", default=1)]
    idat: Annotated[
        PathLike | None,
        Option("For arrays: write IDAT files into this directory."),
        OutputFile(contents=_IDAT_FILES),
    ]
    shape: Annotated[str | None, Option("For arrays: 450k (default) or epic.")]
    manifest: Annotated[
        PathLike | None, Option("For arrays: use this manifest's probes."), InputFile()
    ]
    draw: Annotated[
        int | None,
        Option("For studies: the replicate number (2, 3, ...), for more data sets of one design."),
    ]
    truth: Annotated[
        PathLike | None, Option("For studies: write the ground truth by probe."), TABLE_FILE
    ]
    informative: Annotated[
        float | None,
        Option("For subtypes, groups and mixtures: the fraction of probes with an effect."),
    ]
    profiles: Annotated[
        Table | None,
        Option("For subtypes and mixtures: a table by probe of real values."),
        InputFile(),
    ]
    share: Annotated[
        float | None, Option("For subtypes: the fraction of samples in subtype b. Default: 0.5.")
    ]
    largest_effect: Annotated[float | None, Option("For subtypes: the maximum log odds ratio.")]
    scenario: Annotated[str | int | None, Option("For batches: 0 to 5, or 1a to 1f. Default: 1.")]
    batch_effect: Annotated[
        bool | None, Option("For batches: whether batches differ. Default: yes.")
    ]
    correlated: Annotated[
        bool | None,
        Option(
            "For groups: whether probes share factors. Default: no.",
            flag="--correlated/--independent",
        ),
    ]
    effect: Annotated[
        float | None, Option("For mixtures: the change of beta in cases. Default: 0.1.")
    ]
    affected: Annotated[
        str | None, Option("For mixtures: the one cell type that changes. Default: all.")
    ]
    noise: Annotated[float | None, Option("For mixtures: the SD of each beta. Default: 0.1.")]
    cell_types: Annotated[
        int | None, Option("For mixtures: the number of cell types to make from the profiles.")
    ]
    fractions: Annotated[
        Table | None,
        Option("For mixtures: a table by sample of case and each cell type's fraction."),
        InputFile(),
    ]


def _simulate_arrays(
    store: PathLike | None, user_options: dict[str, Any], engine: "Engine"
) -> DataFrame:
    from gpumeth.io.manifest.cache import load_manifest
    from gpumeth.simulation.array_writer import (
        create_simulated_cohort,
        write_cohort_store,
        write_idats,
    )
    from gpumeth.simulation.dispatch import check_simulation_options

    check_simulation_options(
        "arrays", user_options, ["samples", "probes", "seed", "idat", "shape", "manifest"]
    )
    idat, manifest = user_options.get("idat"), user_options.get("manifest")
    target = store or idat
    if not target or (store and idat):
        raise GpumethError("Give either --store or --idat.")
    cohort = create_simulated_cohort(
        user_options.get("shape", "450k"),
        user_options.get("probes"),
        load_manifest(as_path(manifest)) if manifest else None,
        user_options["seed"],
    )
    sample_count = user_options.get("samples", 24)
    if store:
        return write_cohort_store(cohort, sample_count, as_store(target), engine)
    return write_idats(cohort, sample_count, as_path(target), engine)


def _run_cli(arguments: Arguments) -> None:
    if not (target := arguments.get("store") or arguments.get("idat")):
        raise GpumethError("Give --store, or for arrays either --store or --idat.")
    result = simulate(**arguments)
    sample_count = result.sizes["sample"] if hasattr(result, "dims") else len(result)
    print(f"{target}: {format_count(sample_count, 'simulated array')}.")


@command("simulate", 95, run_cli=_run_cli)
def simulate(
    kind: Annotated[
        str,
        Option(
            "arrays; or a study: subtypes, batches, groups, mixtures or replicates.",
            is_required_by_cli=True,
        ),
    ] = "arrays",
    *,
    store: Annotated[PathLike | None, Option("Write into this store.")] = None,
    **options: Unpack[SimulationOptions],
) -> Any:
    """Simulate arrays or a study with known ground truth.

    Arrays have slide, dye and background effects. Each study follows a published design.

    Returns
    -------
    DataFrame or Dataset
        For arrays, their sample sheet with the simulated effects. For a study, a Dataset like that
        of `gpumeth.open`, with the ground truth as coordinates.
    """
    from gpumeth.simulation.dispatch import STUDY_DESIGNS, create_simulation_design
    from gpumeth.simulation.store_writer import write_study_store

    kind = validate_choice("KIND", kind, ["arrays", *STUDY_DESIGNS])
    user_options: dict[str, Any] = {
        name: value
        for name, value in options.items()
        if value is not None and name not in RESOURCE_OPTIONS
    }
    engine = make_engine(options)
    if kind == "arrays":
        return _simulate_arrays(store, user_options, engine)
    user_options |= {
        name: as_table(user_options[name])
        for name in ("profiles", "fractions")
        if name in user_options
    }
    truth_file = parse_table_path(user_options.pop("truth", None))
    study = create_simulation_design(kind, user_options, engine.memory_budget).simulate_study()
    if store:
        write_study_store(study, as_store(store), engine)
    if truth_file:
        truth_file.write_frame(study.probes)
    return study.to_dataset()
