# Usage: Rscript cell_fractions.R METHOD BETAS.bin PANEL.csv
# Prints the CPU seconds of fitting every sample with the solver that EpiDISH calls, or "absent".
arguments <- commandArgs(trailingOnly = TRUE)
package <- c(rpc = "MASS", cp = "quadprog")[[arguments[1]]]
if (!require(package, character.only = TRUE, quietly = TRUE)) {
  cat("absent\n")
  quit()
}
panel <- as.matrix(read.csv(arguments[3], row.names = 1))
betas <- matrix(readBin(arguments[2], "double", file.size(arguments[2]) / 8), nrow(panel))
design <- cbind(1, panel)
gram <- crossprod(panel)
limits <- cbind(-1, diag(ncol(panel)))
bounds <- c(-1, numeric(ncol(panel)))
fit <- switch(arguments[1],
  rpc = function(y) rlm(design[!is.na(y), ], y[!is.na(y)], maxit = 50)$coefficients,
  cp = function(y) {
    if (!anyNA(y)) {
      return(solve.QP(gram, crossprod(panel, y), limits, bounds)$solution)
    }
    own <- panel[!is.na(y), ]
    solve.QP(crossprod(own), crossprod(own, y[!is.na(y)]), limits, bounds)$solution
  }
)
cat("\n", sum(system.time(for (sample in seq_len(ncol(betas))) fit(betas[, sample]))[1:2]), "\n")
