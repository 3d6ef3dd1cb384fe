# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t hotstage:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t hotstage:cuda .
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
# Ray would report its usage and, with no such file in its home, ask the cloud where it is.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
RUN useradd --uid 1000 --create-home hotstage && echo '{}' > /home/hotstage/ray_bootstrap_config.yaml
# Kubernetes gives no capability to a user other than root, unless the program that it starts has
# that capability too. The chart starts Ray through this copy, which passes IPC_LOCK on for RDMA.
RUN apt-get update && apt-get install -y --no-install-recommends libcap2-bin && rm -rf /var/lib/apt/lists/* \
    && cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock && setcap cap_ipc_lock=p /usr/local/bin/setpriv-ipc-lock
COPY constraints.txt /source/
WORKDIR /home/hotstage
EXPOSE 8000 9000
CMD ["hotstage", "serve", "--host", "0.0.0.0"]

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch
COPY . /source
RUN pip install '/source[tracing]'
USER 1000

FROM base AS cuda
# Triton compiles its launchers when it runs, and NIXL reaches RDMA through these libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
# PyPI's torch brings CUDA's libraries and Triton. The driver comes from the host, and for CUDA 13
# it must be 580 or later.
RUN pip install torch
COPY . /source
RUN pip install '/source[nixl,tracing]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Any user can write here, whichever one the container runs as.
ENV TRITON_CACHE_DIR=/tmp/triton
USER 1000
