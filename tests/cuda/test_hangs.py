"""What a test prints when it hangs."""

import signal
import threading

import pytest

from tests.kernels import declared
from tests.support import hangs
from tests.support.processes import start_python, wait_until
from tests.support.stand_ins import TORCH_STREAM, Tensor


def launch_on(device):
    arrays = Tensor(dtype="float64", device=device), Tensor(device=device)
    declared.ECHO["cuda"].variant().launch(1, *arrays, True, 1, 4, 1.0, 1)


def test_every_thread_and_stream_is_reported(driver, tmp_path):
    launched, released, log = threading.Event(), threading.Event(), tmp_path / "log"

    def stuck_on_the_device():
        launch_on(1)
        launched.set()
        released.wait()

    launch_on(0)
    driver["busy_stream"] = TORCH_STREAM + 1
    threading.Thread(target=stuck_on_the_device, daemon=True).start()
    assert launched.wait(60)
    with log.open("a") as file, hangs.watched(file, streams=True, seconds=0.01):
        wait_until(lambda: all(x in log.read_text() for x in ("BUSY", "in stuck_on_the_device")))
    released.set()
    assert "cuda:0, stream 0x7000: idle, after launches of echo" in log.read_text()
    assert "cuda:1, stream 0x7001: BUSY, after launches of echo" in log.read_text()


STUCK_IN_A_GREEN_CONTEXT = """
import torch
from torch.cuda.green_contexts import GreenContext
from tests.kernels.declared import ECHO

green = GreenContext.create(num_sms=16, device_id=0)
green.set_context()
out, x = torch.zeros(6, dtype=torch.float64, device="cuda"), torch.ones(1, device="cuda")
ECHO["cuda"].variant().launch(1, out, x, True, 1, 4, 1.0, 1)
torch.cuda._sleep(60 * 10**9)
torch.cuda.synchronize()
"""


@pytest.mark.gpu(arch=90)
def test_a_tests_process_reports_its_own(shared_cache):
    process = start_python(STUCK_IN_A_GREEN_CONTEXT, HANG_SECONDS=30)
    try:
        streams = next(line for line in process.stderr if "green contexts" in line)
        process.send_signal(signal.SIGABRT)
        assert "BUSY" in streams and "line 11" in process.stderr.read()
    finally:
        process.kill()
