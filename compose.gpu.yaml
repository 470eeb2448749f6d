# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  worker:
    image: trunkline-worker-cuda # Its own name, so that a CPU image that was built before is not taken for it.
    pull_policy: build
    build:
      target: worker-cuda
    entrypoint: [claim_gpus.sh, "${GPUS_PER_WORKER:-1}", /home/trunkline/gpus, trunkline]
    command: worker --device cuda ${WORKER_ARGS:-}
    volumes: ["worker-home:/home/trunkline"] # Compiled kernels, and the claims on GPUs.
    ulimits: { memlock: -1 }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  worker-home:
