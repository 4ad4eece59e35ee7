"""Design matrices from formulas such as `case + log(age) + site:sex`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from gpumeth.cohort.phenotypes import MissingValues, check_spellings, parse_numeric_variable
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.stats.formula_parser import list_columns, parse_formula
from gpumeth.stats.transforms import Transform
from gpumeth.store.schema import CATEGORY_COLUMNS, sort_user_columns_first
from gpumeth.utils.json_objects import JsonObject
from gpumeth.utils.messages import get_logger
from gpumeth.utils.missing_values import find_missing
from gpumeth.utils.type_inference import as_text

log = get_logger(__name__)

MAX_DESIGN_COLUMNS = 200

_COLLINEARITY_TOLERANCE = 1e-8


def find_missing_in_column(table: pd.DataFrame, name: str, option: str) -> np.ndarray:
    """Return a mask of the samples with no value in column `name`. Raise if it does not exist."""
    if name not in table:
        matches = get_close_matches(name.lower(), {str(c).lower() for c in table.columns}, 1)
        hints = (f" Did you mean {c}?" for c in table.columns if [str(c).lower()] == matches)
        hint = next(hints, "")
        raise GpumethError(
            f"{option} names no sample column: {name}.{hint} The columns are: "
            f"{format_list(sort_user_columns_first(table.columns), 60)}."
        )
    return find_missing(table[name])


def select_complete_rows(masks: Mapping[str, np.ndarray], ids: pd.Index, step: str) -> np.ndarray:
    """Return the rows that are in none of the `masks` of missing values, and log the others."""
    for name, is_missing in masks.items():
        if is_missing.all():
            raise GpumethError(f"No sample has a value for {name}.")
        if is_missing.any():
            log.warning(
                f"{step} leaves out {format_count(int(is_missing.sum()), 'sample')} with no "
                f"{name}: {format_list(ids[is_missing])}."
            )
    is_incomplete = np.any([np.zeros(len(ids), bool), *masks.values()], axis=0)
    if is_incomplete.all():
        raise GpumethError(f"No sample has a value for each of {format_list(masks)}.")
    return np.flatnonzero(~is_incomplete)


def list_variables(*formulas: str | None) -> list[str]:
    terms = (term for text in formulas for term in parse_formula(text or "none", "The model")[0])
    return list_columns(name for term in terms for name in term)


def find_model_rows(
    table: pd.DataFrame,
    formulas: Mapping[str, str | None],
    missing_values: MissingValues,
    step: str,
) -> np.ndarray:
    """Return the rows with a value for each variable of `formulas`, which is keyed by option."""
    options = {
        name: option
        for option, text in formulas.items()
        for term in parse_formula(text or "none", option)[0]
        for name in list_columns(term)
    }
    variables = [name for name, option in options.items() if option != "--batch"]
    table = missing_values.mask_table(table, variables, options)
    masks = {name: find_missing_in_column(table, name, option) for name, option in options.items()}
    return select_complete_rows(masks, table.index, step)


def get_complete_column(table: pd.DataFrame, name: str, option: str) -> pd.Series:
    """Return column `name`. Raise `GpumethError` if any of its values is missing."""
    if (is_missing := find_missing_in_column(table, name, option)).any():
        count = format_count(int(is_missing.sum()), "sample")
        quoted_name = name if name.isidentifier() else f"`{name}`"
        raise GpumethError(
            f"{option} needs {name}, which is missing for {count}: "
            f"{format_list(table.index[is_missing])}. Fill it in, or leave them out with "
            f'--where "{quoted_name} is not None".'
        )
    return table[name]


def get_category_column(table: pd.DataFrame, name: str, option: str) -> pd.Series:
    """Return the complete column `name` as text, even if it is numeric."""
    text = as_text(get_complete_column(table, name, option)).str.strip()
    levels = pd.Series(text.unique())
    if (is_case_variant := levels.str.casefold().duplicated(keep=False)).any():
        raise GpumethError(
            f"Column {name} has values that differ only in case: "
            f"{format_list(levels[is_case_variant])}. Use one spelling for each."
        )
    return text


def _evaluate_transform(
    transform: Transform, table: pd.DataFrame, state: dict[str, Any], option: str
) -> np.ndarray:
    columns = {}
    for name in transform.columns:
        values = get_complete_column(table, name, option)
        if name in CATEGORY_COLUMNS or (numbers := parse_numeric_variable(values)) is None:
            raise GpumethError(f"{option} has {transform}, but {name} is a category, not a number.")
        columns[name] = numbers.to_numpy()
    return transform.evaluate(pd.DataFrame(columns, table.index), state, option)


def _name_outputs(transform: str, column_count: int) -> list[str]:
    if column_count == 1:
        return [str(transform)]
    return [f"{transform}[{index + 1}]" for index in range(column_count)]


@dataclass(frozen=True)
class FormulaModel(JsonObject):
    """A formula with its variables' levels and scales."""

    option: str
    terms: Sequence[Sequence[str]]
    levels: dict[str, list[str]]  # of categories; the first is the baseline
    scales: dict[str, Sequence[float]]  # of numbers: the mean and SD
    # For each function call, the names of its "outputs" in `scales`, and its fitted "state".
    transforms: dict[str, dict[str, Any]] = field(default_factory=dict)

    JSON_KEYS: ClassVar = {
        "option": "option",
        "terms": "terms",
        "levels": "levels",
        "scales": "scales",
        "transforms": "transforms",
    }

    @classmethod
    def fit(cls, text: str, table: pd.DataFrame, option: str) -> "FormulaModel":
        terms, categorical_names = parse_formula(text, option)
        levels, scales, transforms = {}, {}, {}
        for name in dict.fromkeys(name for term in terms for name in term):
            if isinstance(name, Transform):
                state: dict[str, Any] = {}
                basis = _evaluate_transform(name, table, state, option)
                if not np.ptp(basis, axis=0).all():
                    raise GpumethError(f"{option} has {name}, which is the same for all samples.")
                outputs = _name_outputs(name, basis.shape[1])
                transforms[name] = {"outputs": outputs, "state": state}
                for output, column in zip(outputs, basis.T, strict=True):
                    scales[output] = [float(column.mean()), float(column.std(ddof=1))]
                continue
            values = get_complete_column(table, name, option)
            is_category = name in (*categorical_names, *CATEGORY_COLUMNS)
            numbers = None if is_category else parse_numeric_variable(values)
            if (values if numbers is None else numbers).nunique() < 2:
                raise GpumethError(f"{option} has {name}, which is the same for all samples.")
            if numbers is None:
                levels[name] = sorted(get_category_column(table, name, option).unique())
                check_spellings(name, levels[name])
            else:
                scales[name] = [float(numbers.mean()), float(numbers.std())]
        model = cls(option, terms, levels, scales, transforms)  # type: ignore[arg-type]
        column_count = sum(np.prod([len(c) for c in model._get_codings(t)]) for t in terms)
        if column_count > MAX_DESIGN_COLUMNS:
            sizes = [f"{name} has {len(levels[name]):,} values" for name in levels]
            sizes += [
                f"{name} has {format_count(len(fitted['outputs']), 'column')}"
                for name, fitted in transforms.items()
            ]
            raise GpumethError(
                f"{option} would need {column_count:,} columns, and the limit is "
                f"{MAX_DESIGN_COLUMNS}: {format_list(sizes)}."
            )
        return model

    def to_json(self) -> dict[str, Any]:
        content = super().to_json()
        if not self.transforms:  # the key is optional in the stored format
            del content["transforms"]
        return content

    @property
    def variables(self) -> list[str]:
        """The sample columns that the model reads."""
        return list_columns(self._parse_variables())

    def _parse_variables(self) -> list[str]:
        """Return the variables of the terms, which are plain strings if loaded from JSON."""
        names = dict.fromkeys(name for term in self.terms for name in term)
        return [Transform.parse(name) if name in self.transforms else name for name in names]

    def _get_codings(self, term: Sequence[str]) -> list[list[str]]:
        """Return each variable's levels, dropping the baseline if the marginal term is present."""
        model_terms = [set(), *map(set, self.terms)]
        codings = []
        for name in term:
            if name in self.levels:
                has_marginal_term = set(term) - {name} in model_terms  # R's rule
                codings.append(self.levels[name][1:] if has_marginal_term else self.levels[name])
            else:
                codings.append(self.transforms.get(name, {}).get("outputs", [name]))
        return codings

    def _get_level_combinations(self, term: Sequence[str]) -> list[tuple[str, ...]]:
        """Return the levels of each column of `term`. A number's level is its key in `scales`."""
        codings = self._get_codings(term)
        is_full_coding = all(
            len(c) == len(self.levels.get(n, ())) for n, c in zip(term, codings, strict=True)
        )
        combinations = list(product(*codings))
        return combinations[1:] if is_full_coding else combinations

    def describe_contrasts(self, term: Sequence[str]) -> list[str]:
        """Return what the effect of each of a term's columns means, such as `case - control`."""
        if len(term) == 1 and term[0] in self.levels:
            baseline, *other_levels = self.levels[term[0]]
            return [f"{level} - {baseline}" for level in other_levels]
        return [f"per unit of {label}" for label in self.get_column_labels(term)]

    def get_column_labels(self, term: Sequence[str]) -> list[str]:
        """Return a name for each of a term's columns."""
        if len(term) == 1 and term[0] in self.levels:
            return [f"{term[0]}: {contrast}" for contrast in self.describe_contrasts(term)]
        return [
            ":".join(
                f"{n}={v}" if n in self.levels else v for n, v in zip(term, levels, strict=True)
            )
            for levels in self._get_level_combinations(term)
        ]

    def build_design(self, table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
        """Return the design matrix without an intercept, and the term of each column."""
        values: dict[str, np.ndarray] = {}
        for name in self._parse_variables():
            if isinstance(name, Transform):
                fitted = self.transforms[name]
                basis = _evaluate_transform(name, table, fitted["state"], self.option)
                values.update(zip(fitted["outputs"], basis.T, strict=True))
            elif name in self.levels:
                values[name] = get_category_column(table, name, self.option).to_numpy(object)
                if unknown_levels := set(values[name]) - set(self.levels[name]):
                    raise GpumethError(
                        f"The model was fitted without these values of {name}: "
                        f"{format_list(unknown_levels)}."
                    )
            elif (
                numbers := parse_numeric_variable(get_complete_column(table, name, self.option))
            ) is None:
                raise GpumethError(f"The model needs numbers in {name}, which is now a category.")
            else:
                values[name] = numbers.to_numpy()
        for name, (mean, standard_deviation) in self.scales.items():
            values[name] = (values[name] - mean) / standard_deviation
        columns, names = [], []
        for term in self.terms:
            for levels in self._get_level_combinations(term):
                pairs = zip(term, levels, strict=True)
                factors = [values[n] == v if n in self.levels else values[v] for n, v in pairs]
                columns.append(np.prod(factors, 0))
                names.append(":".join(term))
        return np.array(columns, float).reshape(len(columns), len(table)).T, names


def find_dependent_column(columns: np.ndarray, groups: np.ndarray) -> int | None:
    """Return the first column that is collinear with `groups` and the preceding columns."""
    if not columns.size:
        return None
    demeaned = columns - pd.DataFrame(columns).groupby(groups).transform("mean").to_numpy()
    residual_sum_of_squares = np.zeros(columns.shape[1])
    diagonal = np.diag(np.linalg.qr(demeaned, mode="r"))
    residual_sum_of_squares[: len(diagonal)] = diagonal**2
    thresholds = _COLLINEARITY_TOLERANCE * np.maximum((columns**2).sum(axis=0), 1)
    is_dependent = residual_sum_of_squares <= thresholds
    return int(is_dependent.argmax()) if is_dependent.any() else None


def build_full_rank_design(
    model: FormulaModel, table: pd.DataFrame
) -> tuple[np.ndarray, list[str]]:
    design, names = model.build_design(table)
    if (column := find_dependent_column(design, np.zeros(len(table)))) is not None:
        preceding_terms = format_list(dict.fromkeys(names[:column])) or "a constant"
        raise GpumethError(
            f"In {model.option}, {names[column]} is collinear with {preceding_terms}, or has too "
            "few samples for its values. Leave a term out."
        )
    return design, names
