# Usage: Rscript batch_methods.R METHOD VALUES.bin PROBES SAMPLES.csv
# Prints the CPU seconds of one call on values in memory, or "absent".
arguments <- commandArgs(trailingOnly = TRUE)
method <- arguments[1]
packages <- c(
  combat = "sva", sva = "sva", smartsva = "SmartSVA", isva = "isva", ruv4 = "ruv",
  harman = "Harman", kmeans = "Ckmeans.1d.dp"
)
if (!suppressMessages(require(packages[[method]], character.only = TRUE, quietly = TRUE))) {
  cat("absent\n")
  quit()
}
samples <- read.csv(arguments[4])
probes <- as.integer(arguments[3])
values <- matrix(readBin(arguments[2], "double", probes * nrow(samples)), probes)
dimnames(values) <- list(seq_len(probes), samples[[1]])
full <- model.matrix(~ case + age, samples)
null <- model.matrix(~age, samples)
controls <- seq_len(probes) %% 10 == 1
set.seed(1)
call <- switch(method,
  combat = function() ComBat(values, samples$slide, full),
  sva = function() sva(values, full, null, n.sv = 5),
  smartsva = function() smartsva.cpp(values, full, null, n.sv = 5),
  isva = function() isvaFn(values, samples$case, ncomp = 5, icamethod = "fastICA"),
  ruv4 = function() RUV4(t(values), samples$case, controls, 5, Z = null),
  harman = function() reconstructData(harman(values, samples$case, samples$slide)),
  kmeans = function() for (row in seq_len(probes)) Ckmeans.1d.dp(values[row, ], c(1, 5))
)
seconds <- sum(system.time(suppressWarnings(call()))[1:2])
cat("\n", seconds, "\n")
