ARG SERVICES

# Holds a pod's namespaces open, in place of Kubernetes' own pause image.
FROM scratch AS pause
COPY catatonit /
ENTRYPOINT ["/catatonit", "-P"]

# Stands in for the chart's Jaeger and Valkey, and is the client pod too.
FROM ${SERVICES} AS tools
USER 0
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    pip install --constraint /lists/constraints.txt openai
COPY grpcurl jaeger-all-in-one valkey-server /usr/local/bin/
COPY *.py /tools/
USER 10001
ENTRYPOINT ["tini", "--", "python", "/tools/jaeger.py"]
