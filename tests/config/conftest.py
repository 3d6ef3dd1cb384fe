import pytest

from hotstage.config.policy.load import load_config


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "policy.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load
