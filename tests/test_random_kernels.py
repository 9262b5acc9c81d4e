import pytest
from generator import kernels
from hypothesis import HealthCheck, Phase, given, note, reject, seed, settings
from support import Emulator, Gpu, Simulator, kernel_from

from raddle.passes.allocate import OverBudget

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
ON_GPU = pytest.mark.gpu, pytest.mark.long


@pytest.mark.parametrize(
    ("device", "batch", "count"),
    [
        *(pytest.param(Simulator(), batch, 25, id=f"simulator-{batch}") for batch in range(6)),
        *(pytest.param(Emulator(lean=batch % 3), 100 + batch, 8, id=f"emulator-{batch}") for batch in range(6)),
        *(pytest.param(Gpu(), batch, 10, id=f"gpu-{batch}", marks=ON_GPU[: 1 + (batch >= 40)]) for batch in range(200)),
    ],
)
def test_a_random_kernel_means_what_its_plain_loop_means(device, batch, count):
    @seed(batch)
    @settings(
        max_examples=count, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(kernels)
    def check(drawn):
        source, arguments, options = drawn
        note(source)
        try:
            device.check(kernel_from(source), *arguments, **options)
        except OverBudget:  # a few have too many tiles between roles; hypothesis draws another
            reject()

    check()
