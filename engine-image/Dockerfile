# Build from the repository's root: docker build --file engine-image/Dockerfile .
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

FROM ${BASE}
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

COPY --from=kernels /built /opt/modelfleet/src
COPY engine-image/modelfleet_engine /opt/modelfleet/src/modelfleet_engine
RUN python -m compileall -q --invalidation-mode unchecked-hash /opt/modelfleet/src \
 && chmod -R a+rX /opt/modelfleet/src

USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["modelfleet-engine"]
