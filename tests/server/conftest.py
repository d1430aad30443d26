import pytest

from tests.support.agent import agent_model
from tests.support.serving import serving


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server whose model calls a tool, and then answers."""
    with serving(agent_model(tmp_path_factory.mktemp("agent") / "agent.gguf"), "-t", 1) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in "".join(server.log)
