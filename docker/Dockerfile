# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t gpumeth .
#   docker build -f docker/Dockerfile --target cuda -t gpumeth:cuda .
FROM python:3.11-slim-bookworm AS base
RUN useradd --create-home --uid 1000 gpumeth && install -d -m 1777 /cache /data
# /cache, and not a home folder, so that any --user can write to it.
ENV PATH=/opt/gpumeth/bin:$PATH \
    XDG_CACHE_HOME=/cache \
    MPLCONFIGDIR=/cache/matplotlib
WORKDIR /data
ENTRYPOINT ["gpumeth"]
CMD ["--help"]

# CUDA's libraries come as wheels with CuPy, and the driver from the host.
FROM base AS cuda
ARG CUDA=13
RUN --mount=target=/source \
    /source/docker/install.sh /source /opt/gpumeth "cluster,s3,cuda${CUDA}"
ENV CUPY_CACHE_DIR=/cache/cupy \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
RUN --mount=target=/source \
    /source/docker/install.sh /source /opt/gpumeth cluster,s3
USER 1000
