"""A cohort's betas and phenotypes, from a store or from memory."""
