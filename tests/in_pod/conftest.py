from tests.inspection.conftest import hub

__all__ = ["hub"]
