# For tests only: exits as the GPU engine does when its self-check fails. It has no torch, and checks nothing.
ARG ENGINE
FROM ${ENGINE}
LABEL dev.modelfleet.stand-in="A GPU engine whose self-check always fails, for tests"
COPY --chmod=644 failing_self_check.py /failing_self_check.py
ENTRYPOINT ["python", "/failing_self_check.py"]
