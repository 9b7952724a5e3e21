# Any Debian-based image with Python 3.12 or later.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python3 -m venv --without-pip /opt/unstall
COPY pyproject.toml constraints.txt README.md ./
COPY proxy proxy
# The root is read-only at run time, so bytecode that is not compiled now would be compiled at every start.
RUN python3 -m pip --python /opt/unstall/bin/python install --no-compile --constraint constraints.txt . \
 && /opt/unstall/bin/python -m compileall -q --invalidation-mode unchecked-hash /opt/unstall/lib

# The init container of transparent mode: --target redirect. It runs as root with NET_ADMIN, then exits.
FROM ${BASE} AS redirect
RUN apt-get update \
 && apt-get install --yes --no-install-recommends nftables \
 && rm -rf /var/lib/apt/lists/*
COPY --chmod=644 deploy/transparent/redirect.nft /etc/redirect.nft
ENTRYPOINT ["nft", "--file", "/etc/redirect.nft"]

FROM ${BASE} AS sidecar
LABEL org.opencontainers.image.title="unstall" \
      org.opencontainers.image.description="A proxy that keeps coding agents from hanging on stalled LLM streams"
# Python's own images ship the standard library without bytecode.
RUN python3 -c "import compileall, re, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), rx=re.compile('/(test|site-packages|lib2to3)/'), quiet=1)" \
 && groupadd --gid 8877 unstall \
 && useradd --uid 8877 --gid 8877 --home-dir /var/lib/unstall --no-create-home --shell /usr/sbin/nologin unstall \
 && install --directory --owner 8877 --group 8877 /var/lib/unstall /var/lib/unstall/trust
COPY --from=build /opt/unstall /opt/unstall
COPY --chmod=644 deploy/healthcheck.py /opt/unstall/healthcheck.py
# The proxy stays on loopback, which a pod's containers share. Admin faces outward for probes and Prometheus.
ENV PATH=/opt/unstall/bin:$PATH \
    TMPDIR=/var/lib/unstall \
    UNSTALL_HOME=/var/lib/unstall \
    UNSTALL_ADMIN=0.0.0.0:8878 \
    UNSTALL_LOG_FORMAT=json
# A number, so that Kubernetes can check runAsNonRoot. redirect.nft exempts this user.
USER 8877:8877
VOLUME /var/lib/unstall
EXPOSE 8877 8878
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "/opt/unstall/healthcheck.py"]
ENTRYPOINT ["unstall"]
CMD ["serve"]
