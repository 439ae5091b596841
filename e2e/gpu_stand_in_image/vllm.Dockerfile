# For tests only: takes the command of a vLLM replica and runs the CPU engine. It has no vLLM, and uses no GPU.
ARG ENGINE
FROM ${ENGINE}
LABEL dev.modelfleet.stand-in="The CPU engine in place of vLLM on a GPU, for tests"
COPY --chmod=755 as_vllm.py /opt/modelfleet/bin/vllm
