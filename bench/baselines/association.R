# Prints the CPU seconds of one analysis of M-values: METHOD values.bin PROBES samples.csv
given <- commandArgs(TRUE)
if (!requireNamespace(if (given[1] == "repeats") "lme4" else "limma", quietly = TRUE)) {
  cat("absent\n")
  quit()
}
samples <- read.csv(given[4])
probes <- as.integer(given[3])
m <- matrix(readBin(given[2], "double", probes * nrow(samples)), probes)
m[is.nan(m)] <- NA
moderated <- function(formula) {
  fit <- limma::eBayes(limma::lmFit(m, model.matrix(formula, samples)))
  limma::topTable(fit, "case", number = Inf, sort.by = "none")
}
repeats <- function() {
  first <- suppressMessages(lme4::lmer(m[1, ] ~ ill + age + (1 | person), samples))
  apply(m, 1, function(y) coef(summary(suppressMessages(lme4::refit(first, y)))))
}
run <- switch(given[1],
  limma = function() moderated(~ case + age),
  slides = function() moderated(~ case + age + slide),
  repeats = repeats
)
cat(median(replicate(3, sum(system.time(run())[1:2]))), "\n")
