# The relay with its mirror in PostgreSQL. docs/deploy.md has the commands.
name: dsh-relay

services:
  relay:
    build: ..
    environment:
      DEEPSEEK_API_KEY: ${DEEPSEEK_API_KEY:?set it in .env}
      DSH_RELAY__MIRROR__URL: postgres://relay:${POSTGRES_PASSWORD:?set it in .env}@postgres/relay?statement-cache-capacity=100
    ports:
      - 127.0.0.1:41241:41241
    volumes:
      - data:/var/lib/dsh-relay
    # bubblewrap makes namespaces and mounts a new /proc, which Docker forbids by default.
    security_opt:
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: relay
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, relay]
      interval: 5s
    restart: unless-stopped

volumes:
  data:
  postgres:
