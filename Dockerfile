# Any Debian image with Python 3.15 or later will do.
ARG BASE=docker.io/library/python:3.15-slim-trixie

FROM ${BASE} AS build
WORKDIR /source
COPY requirements.lock .
RUN python3 -m venv /opt/brainztableinator \
    && /opt/brainztableinator/bin/pip install --no-cache-dir --requirement requirements.lock
COPY . .
RUN /opt/brainztableinator/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE}
# The pipeline's compose file probes with curl.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/brainztableinator /opt/brainztableinator
# The name that a bare supervisorctl looks for.
RUN ln -s /opt/brainztableinator/share/brainztableinator/supervisor.conf /etc/supervisord.conf
ENV PATH=/opt/brainztableinator/bin:$PATH HEALTH_HOST=0.0.0.0
USER 1000:1000
EXPOSE 8010
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD curl -sf "http://localhost:${HEALTH_PORT:-8010}/health" || exit 1
ENTRYPOINT ["brainztableinator"]
CMD ["run"]
