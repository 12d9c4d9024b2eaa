# docker build -t rlhf-trainer .
# docker run --gpus all --ipc host --init --stop-timeout 600 -v "$PWD":/workspace rlhf-trainer one_node.sh CONFIG
# With vLLM, for with_servers.sh. Weights travel over NCCL only if the trainer has vLLM's version of it, and so of torch:
# docker build --build-arg VLLM=true --build-arg TORCH=2.14.0 -t rlhf-trainer .

# The devel image, because DeepSpeed and Triton compile code when they first run.
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04

# Without the InfiniBand libraries, NCCL falls back to TCP between hosts. bubblewrap is the code reward's sandbox.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        bubblewrap python3-dev python3-venv libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:/opt/rlhf-trainer/launch:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# In a layer of its own, which a change to the source does not rebuild. It must be built for the CUDA version above.
ARG TORCH=2.13.0
RUN pip install "torch==${TORCH}"

# vLLM has an environment of its own, since it wants an older transformers.
ARG VLLM=false
COPY constraints.txt /tmp/pins.txt
RUN if [ "${VLLM}" = true ]; then \
        python3 -m venv /opt/vllm \
        && /opt/vllm/bin/pip install "$(grep '^vllm==' /tmp/pins.txt)"; \
    elif [ "${VLLM}" != false ]; then \
        echo "VLLM must be true or false, not ${VLLM}." >&2 && exit 1; \
    fi
ENV SERVER_COMMAND=/opt/vllm/bin/vllm

ARG EXTRAS=deepspeed,lora,math,wandb,tensorboard
COPY . /opt/rlhf-trainer
RUN grep --invert-match '^torch==' /opt/rlhf-trainer/constraints.txt > /tmp/constraints.txt \
    && pip install --constraint /tmp/constraints.txt "/opt/rlhf-trainer[${EXTRAS}]"

WORKDIR /workspace
ENV HF_HOME=/workspace/.cache/huggingface
CMD ["rlhf-trainer", "--help"]
