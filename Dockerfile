# One target for each service: router, tokenizer, detokenizer, worker (for a CPU) and worker-cuda.
ARG PYTHON_IMAGE=python:3.12-slim
# FlashInfer compiles its kernels at the first start, so this needs nvcc.
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${PYTHON_IMAGE} AS base
COPY deploy/prepare_image.sh /tmp/
RUN sh /tmp/prepare_image.sh
ENV PATH=/opt/trunkline/bin:$PATH PIP_NO_CACHE_DIR=1 HF_HOME=/models TRUNKLINE_HOST=0.0.0.0
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["trunkline", "health"]
ENTRYPOINT ["trunkline"]

FROM base AS wheel
COPY pyproject.toml README.md /source/
COPY services /source/services
RUN pip wheel --no-deps --wheel-dir /wheel /source

# Extras cannot take torch away, so the light images install a dependency group, and then the package alone.
FROM base AS router
COPY pyproject.toml /tmp/
RUN pip install --group /tmp/pyproject.toml:router
COPY --from=wheel /wheel /tmp/wheel
RUN pip install --no-deps /tmp/wheel/*.whl
USER 10001
EXPOSE 30000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
  CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:30000'); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
CMD ["router"]

FROM base AS text
COPY pyproject.toml /tmp/
RUN pip install --group /tmp/pyproject.toml:text
COPY --from=wheel /wheel /tmp/wheel
RUN pip install --no-deps /tmp/wheel/*.whl
USER 10001

FROM text AS tokenizer
CMD ["tokenizer"]

FROM text AS detokenizer
CMD ["detokenizer"]

FROM base AS worker
# The CPU kernels are compiled at the first start, for the machine that runs them.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
  && rm -rf /var/lib/apt/lists/*
# PyTorch's index of CPU builds saves several gigabytes here.
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0
COPY --from=wheel /wheel /tmp/wheel
RUN pip install "$(echo /tmp/wheel/*.whl)[trace]"
USER 10001
CMD ["worker"]

FROM ${CUDA_IMAGE} AS worker-cuda
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv \
  && rm -rf /var/lib/apt/lists/*
COPY deploy/prepare_image.sh /tmp/
RUN sh /tmp/prepare_image.sh
ENV PATH=/opt/trunkline/bin:$PATH PIP_NO_CACHE_DIR=1 HF_HOME=/models TRUNKLINE_HOST=0.0.0.0
RUN pip install torch==2.13.0
COPY --from=wheel /wheel /tmp/wheel
RUN pip install "$(echo /tmp/wheel/*.whl)[cu13,trace]"
COPY deploy/claim_gpus.sh /usr/local/bin/
USER 10001
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["trunkline", "health"]
ENTRYPOINT ["trunkline"]
CMD ["worker"]
