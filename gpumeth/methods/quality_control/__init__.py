"""Quality control of samples and probes."""

DEFAULT_MIN_DETECTION, DEFAULT_MIN_INTENSITY = 0.8, 2000
