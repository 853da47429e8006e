# From the root of the checkout:
#   docker build -f deploy/Dockerfile --target router -t baton-router:local .
#   docker build -f deploy/Dockerfile --target worker -t baton-worker:local .

FROM python:3.11-slim AS base
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /cache baton && install -d -o baton -g baton /cache
# Models and compiled kernels go to /cache. Nothing else is written outside /tmp.
ENV XDG_CACHE_HOME=/cache PIP_CACHE_DIR=/var/cache/pip PIP_ROOT_USER_ACTION=ignore
# As process 1, baton would miss a SIGTERM that came before it had set its handler.
ENTRYPOINT ["tini", "--", "baton"]

FROM base AS router
RUN --mount=type=bind,target=/source --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /source/constraints.txt /source
USER 10001:10001
CMD ["router"]

FROM base AS worker
# Triton compiles a launcher for its kernels on first use. CUDA's libraries come with torch's wheels.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /source/constraints.txt '/source[worker]'
# GKE mounts the node's driver here, and leaves it to the image to look for it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001
CMD ["worker"]
