from contextlib import nullcontext

import pytest
from support import interpreter
from support.harness import GPU

from moe_comm.utils.device import DeviceLimits


@pytest.fixture(scope="module", autouse=True)
def quick_interpreter():
    with nullcontext() if GPU else interpreter.quickened():
        yield


@pytest.fixture(params=["whole", "sm_limited"])
def limits(request, device):
    return DeviceLimits.of(device)._replace(sms=3, sm_limited=request.param == "sm_limited")


@pytest.fixture(params=["integers", pytest.param("native", marks=pytest.mark.gpu)])
def fp8_limits(request, limits):
    return limits if request.param == "native" else limits._replace(arch=80)
