# `docker compose up` serves a model on a CPU, at 127.0.0.1:30000. docs/fleet.md lists the variables.
x-environment: &environment
  TRUNKLINE_REDIS_URL: redis://redis:6379/0
  TRUNKLINE_GRPC_SECRET:
  TRUNKLINE_LOG_LEVEL:

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 35s # Longer than --drain-timeout.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-member: &member
  <<: *service
  depends_on: [redis]
  volumes: ["${MODEL_CACHE:-models}:/models"]
  environment:
    <<: *environment
    TRUNKLINE_MODEL_PATH: ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct} # A router with it would serve no other.
    HF_TOKEN:
    HF_HUB_OFFLINE:
  healthcheck:
    test: [CMD, trunkline, health, --ready]

services:
  redis:
    <<: *service
    image: redis:8
    user: redis
    # Sessions survive a restart, and are never evicted: the routers refuse more past --max-sessions-mib.
    command: redis-server --dir /data --appendonly yes --save "" --protected-mode no --maxmemory-policy noeviction
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 10s

  router:
    <<: *service
    build: { context: ., target: router }
    command: router --enable-metrics ${ROUTER_ARGS:-}
    # Any start order works. This makes `down` drain the router before the others go.
    depends_on: [tokenizer, detokenizer, worker]
    ports: ["${PUBLISH:-127.0.0.1:30000}:30000"]
    environment:
      <<: *environment
      TRUNKLINE_API_KEY:
      TRUNKLINE_ADMIN_API_KEY:

  tokenizer:
    <<: *member
    build: { context: ., target: tokenizer }
    command: tokenizer ${TOKENIZER_ARGS:-}

  detokenizer:
    <<: *member
    build: { context: ., target: detokenizer }
    command: detokenizer ${DETOKENIZER_ARGS:-}

  worker:
    <<: *member
    build:
      context: .
      target: worker
      args: { TORCH_INDEX: "${TORCH_INDEX:-}" }
    command: worker ${WORKER_ARGS:-}
    shm_size: 8gb # A limit, not a reservation. Ranks talk through it.

volumes:
  models:
  redis:
