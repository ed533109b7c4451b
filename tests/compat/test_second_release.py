"""What the second release pickled still loads."""

import pickle

import pytest
import torch
from support.harness import DATA

from moe_comm import CapacityError


def test_a_pickled_layer_gives_the_same_output_and_checks_before_it_is_saved():
    stored = pickle.loads((DATA / "release-2" / "objects.pickle").read_bytes())
    layer, x, batch = stored["layer"], stored["x"], stored["batch"]
    ids = layer.router(x)[0].flatten()
    assert torch.equal(batch.tokens, x[ids.argsort(stable=True) // 2].bfloat16())
    with torch.no_grad():
        torch.testing.assert_close(layer(x), stored["out"])
        layer(torch.cat([x, x[:1]]))
    with pytest.raises(CapacityError, match="Pass capacity=12 or more"):
        layer.state_dict()
