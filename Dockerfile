# Two images: `services` for the API server, scheduler, KV store and scaler; `worker` adds torch, CUDA, UCX and Mooncake.
# Behind a package mirror, pass the build secrets `pip.conf` and `ca.crt`; neither stays in an image.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
# ca-certificates brings openssl, which makes the scaler's certificate.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && useradd --uid 10001 --create-home kvbaton \
    && python3 -m venv /opt/kvbaton
ENV PATH=/opt/kvbaton/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# A first process ignores SIGTERM until it has a handler, and would leave the kernel compiler's children unreaped.
ENTRYPOINT ["tini", "--", "kvbaton"]

# Dependencies go in as lists, so that their layers outlive changes to the source.
FROM python AS lists
COPY pyproject.toml constraints.txt /lists/
WORKDIR /lists
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["mooncake"], sep="\n")' >worker.txt \
    && grep -vE '^(torch|nixl|cuda-|nvidia-|mooncake-)' worker.txt >services.txt \
    && rm pyproject.toml

FROM python AS wheel
COPY . /source
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    pip wheel --no-deps --wheel-dir /wheel /source

FROM python AS services-dependencies
COPY --from=lists /lists /lists
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    pip install --constraint /lists/constraints.txt --requirement /lists/services.txt

FROM services-dependencies AS worker-dependencies
# Triton compiles its launchers with a C compiler, at run time. Mooncake needs libcurl, libibverbs and libnuma.
# Kubernetes gives an added capability to root alone. This copy of setpriv passes IPC_LOCK, which RDMA needs, on
# to a worker that is not root.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libcap2-bin libpython3-dev \
        ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock \
    && setcap cap_ipc_lock=p /usr/local/bin/setpriv-ipc-lock
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    pip install --constraint /lists/constraints.txt --requirement /lists/worker.txt
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM worker-dependencies AS worker
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps --no-index /wheel/*.whl
USER 10001

FROM services-dependencies AS services
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps --no-index /wheel/*.whl
USER 10001
