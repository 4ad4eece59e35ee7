# Seconds an array for a preprocessing method, on up to 12 450K arrays that are already in memory.
arguments <- commandArgs(trailingOnly = TRUE)
needed <- c(arguments[2], "minfi", "IlluminaHumanMethylation450kmanifest",
            "IlluminaHumanMethylation450kanno.ilmn12.hg19")
if (!all(sapply(needed, requireNamespace, quietly = TRUE))) {
  cat("absent\n")
  quit()
}
suppressMessages(library(minfi))
files <- list.files(arguments[3], "_Grn.idat$", recursive = TRUE, full.names = TRUE)
scans <- read.metharray(head(sub("_Grn.idat$", "", files), 12))
annotation(scans) <- c(array = "IlluminaHumanMethylation450k", annotation = "ilmn12.hg19")
raw <- preprocessRaw(scans)
design <- getProbeType(raw)
elapsed <- system.time(switch(arguments[1],
  noob = preprocessNoob(scans),
  swan = preprocessSWAN(scans, raw),
  funnorm = preprocessFunnorm(scans),
  illumina = preprocessIllumina(scans),
  dasen = wateRmelon::dasen(getMeth(raw), getUnmeth(raw), design),
  bmiq = apply(getBeta(raw), 2, wateRmelon::BMIQ, ifelse(design == "I", 1, 2), plots = FALSE),
  enmix = ENmix::preprocessENmix(scans, nCores = 1),
  quantile = ENmix::norm.quantile(raw)
))[["elapsed"]]
cat("\n", elapsed / ncol(scans), "\n")
