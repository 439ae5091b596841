# For tests only: takes a GPU replica's arguments and runs the CPU engine. It uses no GPU.
ARG ENGINE
FROM ${ENGINE}
LABEL dev.modelfleet.stand-in="The CPU engine in place of the GPU engine, for tests"
COPY --chmod=644 on_the_cpu.py /on_the_cpu.py
ENTRYPOINT ["python", "/on_the_cpu.py"]
