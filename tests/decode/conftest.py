from ..patching.conftest import inference, seen  # noqa: F401
