# From the top of a checkout: docker build -f conf/Dockerfile -t hoofbeat .

FROM python:3.13-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group hoofbeat \
    && install -d -o hoofbeat -g hoofbeat /data /pages

COPY setup.cfg pyproject.toml README.rst /src/
COPY broker /src/broker
COPY conf /src/conf
COPY frames /src/frames
COPY hoofbeat /src/hoofbeat
RUN pip install --no-cache-dir "/src[mysql,otel,s3]"

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV HOOFBEAT_HOST=0.0.0.0 HOOFBEAT_DATA_DIR=/data
VOLUME /data
EXPOSE 61613 8161
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8161); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["hoofbeat"]
CMD ["serve"]
