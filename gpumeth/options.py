"""The declaration of an option, and the option groups that are common to several commands.

`--help` loads this module, so it imports no numerical library.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NewType, TypeAlias, TypedDict

from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from pandas import DataFrame as DataFrame
    from pandas import Series as Series

    from gpumeth.methods.normalization.reference import Reference as Reference
else:
    DataFrame, Series, Reference = (
        NewType(name, object) for name in ("DataFrame", "Series", "Reference")
    )

Paths: TypeAlias = PathLike | Iterable[PathLike]
Table: TypeAlias = PathLike | DataFrame
Texts: TypeAlias = str | Sequence[str]
MissingValueCodes: TypeAlias = str | float | Sequence[str | float] | None


@dataclass(frozen=True)
class Option:
    """One parameter of a command, for the command line, Python and pipeline files."""

    help: str
    choices: Collection[str] = ()  # in lower case; a value may have any case
    validate: Callable[[Any], object] | None = None  # raises `GpumethError` for a bad value
    default: Any = None  # for a key of a group; a named parameter has it in the signature
    effective_default: Any = None  # for a method's option: the value that None means
    accepted_by_all: Any = None  # for a method's option: a value valid for every other method
    minimum: float | None = None
    open_interval: tuple[float, float] | None = None
    flag: str = ""  # if it is not the name with hyphens; for a positional argument, its label
    is_required_by_cli: bool = False  # and by pipeline files, which return no result either
    is_python_only: bool = False
    is_formula: bool = False  # the value names sample columns


@dataclass(frozen=True)
class InputFile:
    """A marker for an option that names one or more files to read."""

    literal: str = ""  # a pattern for the values that are not files, such as built-in names
    accepts_ids: bool = False  # a list contains ids, and only a single string names a file

    def list_files(self, value: Any) -> list[PathLike]:
        values = value if isinstance(value, list | tuple) and not self.accepts_ids else [value]
        paths = (item for item in values if isinstance(item, str | os.PathLike))
        return [path for path in paths if not re.fullmatch(self.literal, str(path), re.IGNORECASE)]


@dataclass(frozen=True)
class OutputFile:
    """A marker for an option that names a file to write, or a directory of the `contents`."""

    suffixes: Sequence[str] = ()
    has_sidecar: bool = False
    contents: Sequence[str] = ("",)


TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".parquet")
TRACK_SUFFIXES = (".bed", ".bedgraph", ".bed.gz", ".bedgraph.gz")
TABLE_FILE = OutputFile(TABLE_SUFFIXES)
FIGURE_FILE = OutputFile((".png", ".pdf", ".svg"))
ID_FILE = InputFile(accepts_ids=True)

_OUTPUT_OPTION = Option("The table to write.", is_required_by_cli=True)
TableOutput = Annotated[PathLike | None, _OUTPUT_OPTION, TABLE_FILE]
ResultOutput = Annotated[
    PathLike | None, _OUTPUT_OPTION, OutputFile(TABLE_SUFFIXES, has_sidecar=True)
]
StorePath = Annotated[PathLike, Option("The store's directory or s3:// URL.", flag="STORE")]
TargetStore = Annotated[PathLike, Option("The store to create or extend.")]
Source = Annotated[
    Any,
    Option(
        "The store. In Python, also a Dataset, an AnnData or a matrix of probes by samples.",
        flag="STORE",
    ),
]
Layer = Annotated[str | None, Option("The layer to read. Default: beta, or else beta_raw.")]
Where = Annotated[
    str | None, Option("Select samples by a condition, such as \"age > 50 and sex == 'F'\".")
]
Probes = Annotated[
    PathLike | Sequence[str] | None, Option("Select the probes in this list of ids."), ID_FILE
]
ExcludeProbes = Annotated[
    Paths | None,
    Option(
        "Omit the probes of a mask (snp, cross-reactive, poor-mapping, sex-chromosomes) or of a "
        "file of ids. Separate several with commas."
    ),
]
IncludeFailed = Annotated[bool, Option("Include the samples that failed quality control.")]
MissingValues = Annotated[
    MissingValueCodes,
    Option("Missing-value codes of phenotypes, as in -9,-99 or age=999; none if no number is one."),
]
Seed = Annotated[int, Option("The random seed.", default=1)]
Overwrite = Annotated[
    bool, Option("Replace a layer or model that was made with other options or samples.")
]
Repair = Annotated[bool, Option("Read the entire layer to find corrupt shards, and rebuild them.")]
Manifests = Annotated[
    Paths | None, Option("A manifest in Illumina's or SeSAMe's layout."), InputFile()
]
Platform = Annotated[
    str | None, Option("The array platform, if a table's probe ids do not identify it.")
]
ProbeIds = Annotated[
    Sequence[str] | None,
    Option("The probe id of each row of an unlabelled array.", is_python_only=True),
]


class EngineOptions(TypedDict, total=False):
    """Computing resources. No result depends on these, beyond rounding."""

    device: Annotated[
        str | None, Option("The device. Default: auto.", choices=("auto", "cpu", "gpu"))
    ]
    memory: Annotated[
        str | int | None,
        Option("The memory limit, such as 4GB. Default: half of the job's memory."),
    ]
    workers: Annotated[
        int | None, Option("The number of threads, processes, GPUs or jobs. Default: one per core.")
    ]
    scheduler: Annotated[
        Any,
        Option(
            "threads, synchronous, processes or gpus; slurm, pbs, sge or lsf, as in "
            "slurm:cores=8,memory=32GB; or a Dask scheduler's address, file or Client. "
            "Default: the active Dask client, if there is one and the number of workers is not "
            "set; otherwise threads."
        ),
    ]


RESOURCE_OPTIONS = tuple(EngineOptions.__annotations__)


class NewStoreOptions(EngineOptions, total=False):
    shard_samples: Annotated[
        int | None, Option("For a new store: the number of samples per shard, from 8 to 256.")
    ]
    compress: Annotated[bool | None, Option("For a new store: whether to compress its shards.")]


class ParserOptions(NewStoreOptions, total=False):
    """Options for tables whose headers do not describe their values."""

    values: Annotated[
        str | None, Option("The values in columns without a suffix: betas, m-values or percent.")
    ]
    columns: Annotated[
        str | None,
        Option(
            "The order of each sample's columns, from meth,unmeth,beta,p,beads,skip, "
            "where p is the detection p-value."
        ),
    ]
    on_swap: Annotated[
        str,
        Option(
            "If methylated and unmethylated signals seem swapped: stop, exchange or keep.",
            default="stop",
        ),
    ]


class ImportOptions(ParserOptions, total=False):
    samples: Annotated[Table | None, Option("A sample sheet."), InputFile()]
    sheet_name: Annotated[
        str | None, Option("The worksheet of the sample sheet, or else of the input workbooks.")
    ]
    meth: Annotated[PathLike | None, Option("A table of methylated signals."), InputFile()]
    unmeth: Annotated[PathLike | None, Option("A table of unmethylated signals."), InputFile()]
    detection_p: Annotated[PathLike | None, Option("A table of detection p-values."), InputFile()]
    prefix: Annotated[str, Option("Prepend this text to every sample id.", default="")]
    manifest: Manifests
    platform: Platform


class CohortOptions(EngineOptions, total=False):
    """The selection of a layer, samples and probes for an analysis."""

    layer: Layer
    samples: Annotated[
        Table | None, Option("The sample table of betas in memory.", is_python_only=True)
    ]
    where: Where
    probes: Probes
    exclude_probes: ExcludeProbes
    include_failed: Annotated[
        bool | None, Option("Whether to include samples that failed quality control. Default: no.")
    ]
    annotation: Annotated[
        Table | None,
        Option("A probe annotation table, such as of chromosomes or genes."),
        InputFile(),
    ]
