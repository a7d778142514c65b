"""A handle on the stand-in driver, and torch and CuPy as far as a launch looks at them."""

import ctypes
import json
import struct
import sys
from types import ModuleType, SimpleNamespace

from jitkern._model.dtypes import DTYPES


class Driver:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.describe_launch.restype = self.library.describe_map.restype = ctypes.c_char_p

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        values = value if isinstance(value, list) else [value]
        (ctypes.c_int * len(values)).in_dll(self.library, name)[:] = values

    def expect(self, *codes):
        """Say which `struct` codes the kernel's parameters have, as its cubin would."""
        self._layout = "=" + "".join(codes)
        self["parameter_sizes"] = [struct.calcsize(f"={code}") for code in codes] + [0]

    def last_launch(self):
        launch = json.loads(self.library.describe_launch())
        return {**launch, "values": struct.unpack(self._layout, bytes.fromhex(launch["values"]))}

    def last_map(self):
        return json.loads(self.library.describe_map())


class Tensor:
    __torch_dispatch__ = None

    def __init__(self, address=4096, dtype="float32", device=0, shape=(8,), strides=(1,)):
        self.dtype, self.shape = getattr(torch, dtype), shape
        self.is_cuda, self.device = device >= 0, "cpu" if device < 0 else f"cuda:{device}"
        self.address, self.ordinal, self.is_negated = address, device, False
        self.stride, self.element_size = lambda: strides, lambda: DTYPES[dtype].size

    def data_ptr(self):
        return self.address

    def get_device(self):
        return self.ordinal

    def is_neg(self):
        return self.is_negated

    def __len__(self):
        return self.shape[0]


class CupyArray:
    def __init__(self, address=4096, device=0):
        self.data, self.device = SimpleNamespace(ptr=address), SimpleNamespace(id=device)
        self.dtype, self.shape, self.strides = SimpleNamespace(name="float32"), (8,), (4,)


TORCH_STREAM, CUPY_STREAM, SCRATCH = 0x7000, 0x9000, 0x5000

torch = ModuleType("torch")
vars(torch).update(
    {name: f"torch.{name}" for name in DTYPES},
    Tensor=Tensor,
    AcceleratorError=type("AcceleratorError", (RuntimeError,), {}),
    nn=SimpleNamespace(Parameter=type("Parameter", (Tensor,), {})),
    cuda=SimpleNamespace(is_available=lambda: False),
    version=SimpleNamespace(hip=None),
    empty=lambda size, dtype, device: Tensor(SCRATCH + size),
    _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda device: TORCH_STREAM + device),
)

cupy = ModuleType("cupy")
vars(cupy).update(
    __spec__=SimpleNamespace(),
    ndarray=CupyArray,
    cuda=SimpleNamespace(get_current_stream=lambda id: SimpleNamespace(ptr=CUPY_STREAM + id)),
)


def become_gpu_machine(torch=torch):
    """In a worker whose `libcuda.so.1` is the stand-in, let Triton's real runtime find a GPU."""
    driver = Driver("libcuda.so.1")
    driver.library.set_device(0)
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: max(driver.library.current_device(), 0)
    torch.cuda.set_device = lambda device: driver.library.set_device(device)
    torch.cuda.get_device_capability = lambda device=0: divmod(driver["capability"], 10)
    torch._C._cuda_getCurrentRawStream = lambda device: TORCH_STREAM + device
    sys.modules.update({"torch": torch, "torch._C": torch._C})
    return driver
