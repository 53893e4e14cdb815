FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out

FROM python:3.12-slim-bookworm
# The agent sees the programs of this image, so add the tools of your projects.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates curl git tini \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --only-binary=:all: deepseek-harness-runtime-bin==0.2.1rc2
RUN useradd --uid 10001 --home-dir /var/lib/dsh-relay dsh-relay \
    && install -d -m 700 -o dsh-relay -g dsh-relay /var/lib/dsh-relay
COPY --from=build /out/bin/dsh-relay /usr/local/bin/

ENV DSH_RELAY__DATA_DIR=/var/lib/dsh-relay \
    DSH_RELAY__SERVER__HOST=0.0.0.0 \
    DSH_RELAY__WORKERS__LINGER=0s
USER 10001
WORKDIR /var/lib/dsh-relay
VOLUME /var/lib/dsh-relay
EXPOSE 41241
HEALTHCHECK --start-period=2m CMD ["curl", "-fsS", "http://127.0.0.1:41241/readyz"]
# tini collects the processes that agents leave behind.
ENTRYPOINT ["tini", "--", "dsh-relay"]
