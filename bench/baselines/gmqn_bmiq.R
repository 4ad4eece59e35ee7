# Seconds an array for the R package's gmqn_bmiq, on signals that are already in memory.
if (!requireNamespace("gmqn", quietly = TRUE)) {
  cat("absent\n")
  quit()
}
files <- commandArgs(trailingOnly = TRUE)
meth <- read.csv(files[1], row.names = 1)
unmeth <- read.csv(files[2], row.names = 1)
times <- sapply(seq_along(meth), function(array) {
  system.time(gmqn::gmqn_bmiq(meth[[array]], unmeth[[array]], rownames(meth)))[["elapsed"]]
})
cat("\n", median(times), "\n")
