import os


def pytest_configure():
    """Spare the processor and the disk in the programs that tests start, which inherit the environment."""
    os.environ.setdefault("GOGC", "400")  # Kubernetes, kubectl and Helm collect garbage less often.
    os.environ.setdefault("ETCD_UNSAFE_NO_FSYNC", "true")
