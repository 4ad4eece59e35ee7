"""Probe masks: the probes that a SNP, cross-reaction, mapping or sex can confound."""

# Each mask's name in `--exclude-probes`, and its column in results and in the tables.
MASK_COLUMNS = {
    "snp": "snp",
    "cross-reactive": "cross_reactive",
    "poor-mapping": "poor_mapping",
    "sex-chromosomes": "sex_chromosome",
}
