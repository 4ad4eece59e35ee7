"""Grouping of table columns by sample, within one table or across related tables."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.matrix.column_roles import (
    BEADS,
    BEADS_B,
    BETA,
    DETECTION,
    INTENSITY_THRESHOLD,
    M_VALUE,
    METH,
    SIGNAL_ROLES,
    UNMETH,
    UNUSED,
    VALUES,
    MatrixColumn,
    normalize_sample_name,
    parse_file_name_roles,
)
from gpumeth.io.matrix.reader import MatrixTable, TableSample
from gpumeth.io.sample_source import BETAS, SIGNALS
from gpumeth.io.virtual_files import get_combined_signature

ColumnsByRole = dict[str, list[tuple[MatrixTable, MatrixColumn]]]
AUXILIARY_ROLES = (DETECTION, BEADS, BEADS_B)
_ROLE_LABELS = {METH: "methylated", UNMETH: "unmethylated", BETA: "beta"}


def infer_default_role(table: MatrixTable) -> str:
    """Return the role of the columns whose names state none, using the file name."""
    file_name_roles = parse_file_name_roles(table.stem)[0] - {UNUSED}
    column_roles = {column.role for column in table.columns}
    role = file_name_roles.pop() if len(file_name_roles) == 1 and column_roles == {VALUES} else BETA
    if role in SIGNAL_ROLES:
        has_intensities = any(column.max_value > INTENSITY_THRESHOLD for column in table.columns)
        return role if has_intensities else BETA
    return BETA if role == M_VALUE else role


def get_column_roles(table: MatrixTable, explicit_role: str | None = None) -> list[str]:
    """Return the role of each column of `table`."""
    default_role = explicit_role or infer_default_role(table)
    return [{VALUES: default_role, M_VALUE: BETA}.get(c.role, c.role) for c in table.columns]


def _build_sample(
    name: str,
    role_columns: ColumnsByRole,
    required_roles: Sequence[str],
    get_signature: Callable[..., str],
) -> TableSample:
    file = next(iter(role_columns.values()))[0][0].file
    error_message = ""
    if missing_roles := [role for role in required_roles if role not in role_columns]:
        role_label = _ROLE_LABELS[missing_roles[0]]
        error_message = f"{file} has a column for {name}, but no {role_label} column."
    elif duplicates := [columns for columns in role_columns.values() if len(columns) > 1]:
        error_message = (
            f"{format_list(dict.fromkeys(table.file for table, _ in duplicates[0]))} has more than "
            f"one column for {name}. Rename one, or give the order of each sample's columns, as in "
            "--columns unmeth,meth,p."
        )
    selected_columns = {
        role: role_columns[role][0]
        for role in (*required_roles, *AUXILIARY_ROLES)
        if role in role_columns
    }
    return TableSample(
        sample_id=name,
        data_type=SIGNALS if METH in required_roles else BETAS,
        file=file,
        file_signature=get_signature(
            tuple(dict.fromkeys(table.file for table, _ in selected_columns.values()))
        ),
        error_message=error_message,
        role_columns=selected_columns,
    )


def _group_columns_by_sample(
    tables: Sequence[tuple[MatrixTable, list[str]]],
) -> dict[str, ColumnsByRole]:
    """Group columns by sample. Names may be spelt differently between tables if unambiguous."""
    columns_by_sample: dict[str, ColumnsByRole] = defaultdict(lambda: defaultdict(list))
    for table, roles in tables:
        table_sample_names = {column.sample for column in table.columns}
        names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in columns_by_sample.keys() - table_sample_names:
            names_by_key[normalize_sample_name(name)].append(name)
        for column, role in zip(table.columns, roles, strict=True):
            name = column.sample
            if (
                name not in columns_by_sample
                and len(matches := names_by_key.get(normalize_sample_name(name), [])) == 1
            ):
                name = name if role in columns_by_sample[matches[0]] else matches[0]
            columns_by_sample[name][role].append((table, column))
    return columns_by_sample


def _group_tables(
    tables: dict[MatrixTable, list[str]], explicit_tables: Sequence[MatrixTable]
) -> list[list[MatrixTable]]:
    """Pair single-signal tables by file name. Unpaired ones form one group."""
    groups, channel_groups = [], defaultdict(list)
    for table, roles in tables.items():
        signals = set(roles) & set(SIGNAL_ROLES)
        if len(signals) == 1:
            key = (
                None
                if table in explicit_tables
                else (table.file.parent, parse_file_name_roles(table.stem)[1])
            )
            channel_groups[key].append(table)
        elif signals or BETA in roles:
            groups.append([table])
    for channel_group in channel_groups.values():
        channel_group.sort(key=lambda table: METH not in tables[table])
    groups += [channel_group for channel_group in channel_groups.values() if len(channel_group) > 1]
    unpaired_tables = [
        channel_group[0] for channel_group in channel_groups.values() if len(channel_group) == 1
    ]
    if unpaired_tables:
        groups.append(sorted(unpaired_tables, key=lambda table: METH not in tables[table]))
    return groups


def build_table_samples(
    tables: Sequence[MatrixTable], explicit_roles: dict[MatrixTable, str] | None = None
) -> list[TableSample]:
    """Return the samples of `tables`. `explicit_roles` has the roles that options give to files."""
    explicit_roles = explicit_roles or {}
    for table, role in explicit_roles.items():
        if not {column.role for column in table.columns} & {role, VALUES}:
            raise GpumethError(
                f"{table.file} was given as the {role} table, but its column names state another "
                f"role: {format_list((column.name for column in table.columns), 3)}."
            )
    roles = {table: get_column_roles(table, explicit_roles.get(table)) for table in tables}
    groups = _group_tables(roles, list(explicit_roles))
    auxiliary_tables = [table for table in tables if set(roles[table]) <= set(AUXILIARY_ROLES)]
    if auxiliary_tables and not groups:
        raise GpumethError(
            f"{auxiliary_tables[0].file} holds only p-values or bead counts, according to its name "
            "and columns. Give the table of signals or betas as well."
        )
    samples, get_signature = [], cache(get_combined_signature)
    for group in groups:
        keys = {parse_file_name_roles(table.stem)[1] for table in group}
        related_tables = [
            table for table in auxiliary_tables if parse_file_name_roles(table.stem)[1] in keys
        ] or auxiliary_tables
        primary_columns = _group_columns_by_sample([(table, roles[table]) for table in group])
        all_columns = (
            _group_columns_by_sample([(table, roles[table]) for table in (*group, *related_tables)])
            if related_tables
            else primary_columns
        )
        group_has_signals = bool(set(roles[group[0]]) & set(SIGNAL_ROLES))
        for name, role_columns in primary_columns.items():
            has_signals = role_columns.keys() & set(SIGNAL_ROLES) or (
                group_has_signals and BETA not in role_columns
            )
            required_roles = SIGNAL_ROLES if has_signals else [BETA]
            samples.append(
                _build_sample(name, all_columns[name] | role_columns, required_roles, get_signature)
            )
    return samples
