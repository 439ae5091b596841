# Build from the repository's root: docker build --file engine-image/Dockerfile .
# With --target cuda, it is the image for NVIDIA GPUs.
# BASE is any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE=docker.io/library/python:3.11-slim

FROM ${BASE} AS kernels
RUN apt-get update -qq \
 && apt-get install -qq --yes --no-install-recommends gcc libc6-dev \
 && python3 -m venv /opt/build \
 && /opt/build/bin/pip install --no-cache-dir 'setuptools>=77'
WORKDIR /source
COPY setup.py .
COPY engine-image/modelfleet_engine/backends/native/kernels engine-image/modelfleet_engine/backends/native/kernels
RUN /opt/build/bin/python setup.py --quiet build_ext --build-lib /built

FROM ${BASE} AS libraries
ENV PATH=/opt/modelfleet/bin:${PATH} PYTHONUNBUFFERED=1 HOME=/tmp

COPY constraints.txt engine-image/requirements.txt /opt/modelfleet/
# The root is read-only in a pod, so Python can't cache bytecode there, and the slim image ships none.
RUN python3 -m venv /opt/modelfleet \
 && cd /opt/modelfleet \
 && bin/pip install --no-cache-dir --no-compile --only-binary :all: -c constraints.txt -r requirements.txt \
 && bin/pip uninstall --quiet --yes pip setuptools \
 && bin/python -m compileall -q -j 0 --invalidation-mode unchecked-hash -x '/(tests?|lib2to3)/' \
      lib "$(bin/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && echo /opt/modelfleet/src > "$(echo lib/python3*/site-packages)/modelfleet.pth" \
 && printf '#!/opt/modelfleet/bin/python\nfrom modelfleet_engine.cli import main\n%s\n' \
      'if __name__ == "__main__": raise SystemExit(main())' > bin/modelfleet-engine \
 && chmod 755 bin/modelfleet-engine

FROM libraries AS engine
COPY --from=kernels /built /opt/modelfleet/src
COPY engine-image/modelfleet_engine /opt/modelfleet/src/modelfleet_engine
RUN python -m compileall -q --invalidation-mode unchecked-hash /opt/modelfleet/src \
 && chmod -R a+rX /opt/modelfleet/src

FROM libraries AS cuda
# GKE mounts the driver's libraries there. Triton keeps what it compiles under HOME, which is writable.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib NVIDIA_DRIVER_CAPABILITIES=compute,utility
# torch's wheels bring CUDA, cuBLAS and NCCL. Triton builds its link to the driver at run time, in C.
RUN headers="$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
 && apt-get update -qq \
 && apt-get install -qq --yes --no-install-recommends gcc libc6-dev \
      $(test -f "$headers/Python.h" || echo python3-dev) \
 && rm -rf /var/lib/apt/lists/* \
 && cd /opt/modelfleet \
 && bin/python -m ensurepip \
 && bin/python -m pip install --no-cache-dir --no-compile --only-binary :all: -c constraints.txt torch triton \
 && bin/python -m pip uninstall --quiet --yes pip \
 && bin/python -m compileall -q -j 0 --invalidation-mode unchecked-hash -x '/(tests?|testing/_internal)/' lib
# Last, so that a change to the engine reuses the gigabytes above.
COPY --from=engine /opt/modelfleet/src /opt/modelfleet/src
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["modelfleet-engine", "--device=cuda"]

FROM engine AS cpu
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["modelfleet-engine"]
