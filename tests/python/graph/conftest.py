import pytest
import torch

import taut.graph

pytest.register_assert_rewrite("graph_checks")


@pytest.fixture(autouse=True)
def reset_graph_settings():
    before = {key: value for key, value in taut.graph.settings().items() if key != "enable_on_import"}
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    taut.graph.configure(**before)
    taut.graph.disable()
