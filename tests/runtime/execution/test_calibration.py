import pytest
from msgspec.structs import replace

from hocket.models.model import LayerInfo
from hocket.runtime.execution.calibration import _timed_spans
from tests.support.runners import settings_for


@pytest.mark.parametrize(
    ("cuts", "first_layer", "spans"),
    [
        (range(1, 30), 1, [range(8), range(8, 16), range(16, 24)]),
        (range(1, 30), 5, [range(8, 16), range(16, 24)]),
        (range(1, 12), 1, [range(8)]),
        ((), 1, [range(30)]),
    ],
)
def test_timed_layers_lie_between_cuts_and_cost_alike(llama, cuts, first_layer, spans):
    sizes = [first_layer] + [1] * 29
    layers = tuple(LayerInfo(parameters=size, active_parameters=size) for size in sizes)
    info = replace(settings_for(llama).model, layers=layers, cuts=tuple(cuts))
    assert _timed_spans(info, range(30)) == spans
