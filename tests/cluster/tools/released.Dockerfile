# One of the product's images, with the code of the build's context in place of its own.
ARG IMAGE
FROM ${IMAGE}
USER 0
COPY . /source
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    pip install --no-deps --force-reinstall /source
USER 10001
