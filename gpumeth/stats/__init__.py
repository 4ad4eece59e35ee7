"""Statistics that the analyses share: model formulas, decompositions and multiple testing."""
