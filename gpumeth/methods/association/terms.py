"""Construction of a design's tested and covariate columns from a formula."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy

from gpumeth.cohort.phenotypes import order_levels, parse_numeric_variable
from gpumeth.errors import GpumethError, format_list
from gpumeth.stats.formula import FormulaModel, build_full_rank_design, get_category_column

_MAX_TESTED_GROUPS = 20
_MAX_LISTED_CONTRASTS = 4


@dataclass(frozen=True)
class DesignTerms:
    covariates: np.ndarray  # scaled to about unit variance
    covariate_names: list[str]  # each column's term
    tested: np.ndarray  # in the units of the sample table
    labels: list[str]  # the label of each tested column's effect
    classes: np.ndarray | None  # each sample's level from 0, if one category is tested
    groups: np.ndarray  # each sample's combination of the tested categories, from 0
    contrast: str  # what a positive effect means


def _match_level(text: str, name: str, levels: Sequence[str], option: str) -> str:
    for level in levels:
        if level.casefold() == text.strip().casefold():
            return level
    raise GpumethError(f"{option} has {text!r}, but {name} has the values {format_list(levels)}.")


def _apply_baselines(
    model: FormulaModel, table: pd.DataFrame, baselines: Sequence[str], tested: Sequence[str]
) -> FormulaModel:
    levels = {
        name: order_levels(table[name], model_levels) for name, model_levels in model.levels.items()
    }
    for baseline in baselines:
        name, separator, requested_level = baseline.partition("=")
        name, requested_level = (
            (name.strip(), requested_level) if separator else (tested[0], baseline)
        )
        if name not in levels:
            raise GpumethError(
                f"--baseline {baseline!r} needs a category, and {name} is not one in this model. "
                f"Write it like group=control, and in the formula C({name}) for numbers."
            )
        baseline_level = _match_level(requested_level, name, levels[name], "--baseline")
        levels[name] = [
            baseline_level,
            *(level for level in levels[name] if level != baseline_level),
        ]
    return replace(model, levels=levels)


def parse_contrast_weights(text: str, name: str, levels: Sequence[str]) -> np.ndarray:
    """Return each level's weight in `text`, such as `(b + c) / 2 - a`, without executing it."""
    level_indices = {level.casefold(): index for index, level in enumerate(levels)}

    def substitute_level(match: re.Match[str]) -> str:
        token = match[1] or match[0]
        is_number = not match[1] and re.fullmatch(r"[\d.]+", token)
        if is_number and token.casefold() not in level_indices:
            return token
        return f"level{level_indices[_match_level(token, name, levels, '--contrast').casefold()]}"

    def evaluate_node(node: ast.expr) -> np.ndarray:
        """Return the levels' weights, followed by the constant term."""
        match node:
            case ast.Name(id=token):
                return np.eye(len(levels) + 1)[int(token.removeprefix("level"))]
            case ast.Constant(value=int() | float() as number):
                return np.eye(len(levels) + 1)[-1] * number
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as operator, operand=operand):
                return evaluate_node(operand) * (-1 if isinstance(operator, ast.USub) else 1)
            case ast.BinOp(op=ast.Add() | ast.Sub() as operator, left=left, right=right):
                sign = -1 if isinstance(operator, ast.Sub) else 1
                return evaluate_node(left) + sign * evaluate_node(right)
            case ast.BinOp(op=ast.Mult() | ast.Div() as operator, left=left, right=right):
                left_weights, right_weights = evaluate_node(left), evaluate_node(right)
                if not right_weights[:-1].any() and right_weights[-1]:
                    return (
                        left_weights * right_weights[-1]
                        if isinstance(operator, ast.Mult)
                        else left_weights / right_weights[-1]
                    )
                if not left_weights[:-1].any() and isinstance(operator, ast.Mult):
                    return left_weights[-1] * right_weights
        raise SyntaxError

    try:
        expression = re.sub(
            r"`([^`]+)`|[\w.]+", substitute_level, text.replace("\u2212", "-").strip()
        )
        weights = evaluate_node(ast.parse(expression, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, ValueError):
        weights = np.zeros(1)
    if weights[-1] or not weights.any() or abs(weights.sum()) > 1e-9:
        raise GpumethError(
            f"--contrast {text!r} must be a linear combination of the levels of {name} whose "
            f'weights sum to 0, as in "{levels[1]} - {levels[0]}" or "(b + c) / 2 - a". Put a '
            "level that contains special characters in `backticks`."
        )
    return weights[:-1]


def _encode_groups(model: FormulaModel, table: pd.DataFrame, name: str) -> np.ndarray | None:
    """Return each sample's level from 0, if `name` is a category or has two values."""
    if name in model.levels:
        levels = pd.Index(model.levels[name])
        return levels.get_indexer(pd.Index(get_category_column(table, name, "--test")))
    if name in model.transforms:
        return None
    values, codes = np.unique(np.asarray(parse_numeric_variable(table[name])), return_inverse=True)
    return codes if len(values) == 2 else None


def _combine_groups(model: FormulaModel, table: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    combined = np.zeros(len(table), int)
    for name in names:
        if (codes := _encode_groups(model, table, name)) is not None:
            combined = pd.factorize(combined * len(table) + codes, sort=True)[0]
    return combined if combined.max() < _MAX_TESTED_GROUPS else 0 * combined


def _encode_classes(model: FormulaModel, table: pd.DataFrame, name: str) -> np.ndarray | None:
    if (codes := _encode_groups(model, table, name)) is None:
        return None
    if len(singleton_rows := np.flatnonzero(np.bincount(codes)[codes] == 1)):
        raise GpumethError(
            f"--test {name} has a group of one: only {table.index[singleton_rows[0]]} has the "
            f"value {table[name].iloc[singleton_rows[0]]}. Correct it, or exclude that sample with "
            "--where."
        )
    return codes


def build_design_terms(
    model: FormulaModel,
    table: pd.DataFrame,
    tested: Sequence[Sequence[str]],
    baselines: Sequence[str],
    contrast: str | None,
) -> DesignTerms:
    model = _apply_baselines(model, table, baselines, tested[0])
    scaled, names = build_full_rank_design(model, table)
    tested_terms = [term for term in model.terms if set(term) in map(set, tested)]
    is_tested = np.isin(names, [":".join(term) for term in tested_terms])
    unscaled_model = replace(model, scales={name: (s[0], 1.0) for name, s in model.scales.items()})
    columns = unscaled_model.build_design(table)[0][:, is_tested]
    covariates, covariate_names = scaled[:, ~is_tested], list(np.array(names, object)[~is_tested])
    single_variable = tested_terms[0][0] if len(tested_terms) == len(tested_terms[0]) == 1 else None
    classes = _encode_classes(model, table, single_variable) if single_variable else None
    groups = _combine_groups(model, table, [name for term in tested_terms for name in term])
    if contrast is not None:
        if single_variable not in model.levels:
            raise GpumethError("--contrast needs one category in --test; for numbers, C(name).")
        levels = model.levels[single_variable]
        weights = parse_contrast_weights(contrast, single_variable, levels)[1:]
        nuisance_columns = columns @ scipy.linalg.null_space(weights[None])
        column = columns @ weights[:, None] / (weights @ weights)
        covariates = np.hstack([covariates, nuisance_columns])
        covariate_names += [single_variable] * nuisance_columns.shape[1]
        return DesignTerms(covariates, covariate_names, column, [contrast], None, groups, contrast)
    labels = [label for term in tested_terms for label in model.get_column_labels(term)]
    contrasts = "; ".join(text for term in tested_terms for text in model.describe_contrasts(term))
    if len(labels) > _MAX_LISTED_CONTRASTS:  # every row of the result repeats it
        contrasts = f"F test of {len(labels)} effects"
    return DesignTerms(covariates, covariate_names, columns, labels, classes, groups, contrasts)
