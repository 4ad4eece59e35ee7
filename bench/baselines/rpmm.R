# Usage: Rscript rpmm.R VALUES.bin PROBES SAMPLES.csv. Prints the CPU seconds of one tree, or "absent".
given <- commandArgs(TRUE)
if (!suppressMessages(require(RPMM, quietly = TRUE))) {
  cat("absent\n")
  quit()
}
probes <- as.integer(given[2])
betas <- t(matrix(readBin(given[1], "double", probes * nrow(read.csv(given[3]))), probes))
cat(sum(system.time(suppressWarnings(blcTree(betas, verbose = 0)))[1:2]), "\n")
