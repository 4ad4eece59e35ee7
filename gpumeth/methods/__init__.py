"""The statistical methods, with one package for each family."""
