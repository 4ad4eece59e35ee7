"""One module for each command: its options, its public function and its printed summary.

Each imports its dependencies when called, so that `import gpumeth` and `gpumeth --help` are fast.
"""
