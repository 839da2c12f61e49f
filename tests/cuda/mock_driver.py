"""Mocks the CUDA driver, so that CPU tensors go through the CUDA target."""

import contextlib
import ctypes
import functools
import os
import random
import threading
from typing import NamedTuple
from unittest import mock

import torch
from cuda.bindings import driver
from emulator import MAX_SHARED_BYTES, WARP, EmulatedModule, Fault

from spotweld.codegen.cuda.device import Device
from spotweld.frontend.importer import importing
from spotweld.runtime import cuda_driver, cuda_graphs, cuda_kernels
from spotweld.runtime.prelude import PRELUDE

Result = driver.CUresult
SUCCESS = Result.CUDA_SUCCESS
H100 = Device(90, 132, 2048)
# With so few threads, small tensors get the schedules that large ones do on a real GPU.
TINY = Device(75, 2, 1024)

_CONTEXT = 0xC0
_ERRORS = {
    Fault.DIVERGENCE: Result.CUDA_ERROR_LAUNCH_FAILED,
    Fault.MISALIGNED: Result.CUDA_ERROR_MISALIGNED_ADDRESS,
    Fault.OUT_OF_BOUNDS: Result.CUDA_ERROR_ILLEGAL_ADDRESS,
    Fault.ASSERTION: Result.CUDA_ERROR_ASSERT,
}


class Launch(NamedTuple):
    ptx: str
    blocks: int
    threads: int
    stream: int


class MockDriver:
    """Has the functions of cuda.bindings.driver that are used, with the driver's own limits.

    Unlike a GPU it runs a kernel at once, reports a fault from that launch, and stays usable.
    """

    CUdevice_attribute = driver.CUdevice_attribute

    def __init__(self, device, seed):
        self.device, self.stream, self.replays = device, 0, 0
        self.launches, self.loaded, self.assertions = [], [], []
        self.events = []  # The calls to PyTorch's CUDA graph API, in order.
        self.sources = {}  # Maps PTX text to the LLVM IR that it was compiled from.
        self.storages = {}  # Maps each result of `data_ptr` to its storage's address range.
        self.ranges = []  # The address ranges of the current launch's arguments.
        self._random, self._local = random.Random(seed), threading.local()
        self._modules, self._functions = [], []
        self._captured, self._pool = None, []

    @property
    def contexts(self):
        """The current thread's stack of CUDA contexts."""
        return vars(self._local).setdefault("contexts", [])

    def cuInit(self, flags):
        return (SUCCESS,)

    def cuGetErrorString(self, status):
        is_assertion = status == Result.CUDA_ERROR_ASSERT
        return SUCCESS, b"device-side assert triggered" if is_assertion else status.name.encode()

    def cuDeviceGet(self, index):
        return (Result.CUDA_ERROR_INVALID_DEVICE, None) if index else (SUCCESS, driver.CUdevice(0))

    def cuDeviceGetAttribute(self, attribute, device):
        return SUCCESS, {
            "COMPUTE_CAPABILITY_MAJOR": self.device.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.device.capability % 10,
            "MULTIPROCESSOR_COUNT": self.device.multiprocessors,
            "MAX_THREADS_PER_MULTIPROCESSOR": self.device.threads_per_multiprocessor,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, driver.CUcontext(_CONTEXT)

    def cuCtxGetCurrent(self):
        return SUCCESS, self.contexts[-1] if self.contexts else driver.CUcontext(0)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        return SUCCESS, self.contexts.pop()

    def _is_context_missing(self):
        return int(self.cuCtxGetCurrent()[1]) != _CONTEXT

    def cuModuleLoadData(self, image):
        if self._is_context_missing():
            return Result.CUDA_ERROR_INVALID_CONTEXT, None
        self.loaded.append(image[: image.index(0)].decode())
        self._modules.append(EmulatedModule(self.sources[self.loaded[-1]]))
        return SUCCESS, driver.CUmodule(len(self._modules))

    def cuModuleGetFunction(self, module, name):
        if name.decode() not in self._modules[int(module) - 1].functions:
            return Result.CUDA_ERROR_NOT_FOUND, None
        self._functions.append((int(module) - 1, name.decode()))
        return SUCCESS, driver.CUfunction(len(self._functions))

    def cuLaunchKernel(self, function, *arguments):
        blocks, *others, shared_bytes, stream, parameters, extra = arguments
        threads = others.pop(2)
        module_index, name = self._functions[int(function) - 1]
        words, max_threads = self._modules[module_index].functions[name]
        if self._is_context_missing():
            return (Result.CUDA_ERROR_INVALID_CONTEXT,)
        fits = 0 < blocks < 2**31 and threads <= max_threads <= 1024 and 8 * words <= 4096
        if not fits or shared_bytes > MAX_SHARED_BYTES or others != [1] * 4 or extra:
            return (Result.CUDA_ERROR_INVALID_VALUE,)
        self.launches.append(Launch(self.loaded[module_index], blocks, threads, stream))
        parameter = ctypes.string_at(ctypes.c_int64.from_address(parameters).value, 8 * words)
        settings = name, parameter, shared_bytes, self.ranges
        run = functools.partial(self._run, self._modules[module_index], settings, blocks, threads)
        if self._captured is None:
            return (run(),)
        self._captured.append(run)
        return (SUCCESS,)

    def _run(self, module, settings, blocks, threads):
        lanes = self._draw_permutation(WARP)
        order = [
            warp * WARP + lane for warp in self._draw_permutation(threads // WARP) for lane in lanes
        ]
        fault, message = module.run(*settings, self._draw_permutation(blocks), order)
        self.assertions += [message] if message else []
        return _ERRORS.get(fault, SUCCESS)

    @contextlib.contextmanager
    def capture_launches(self, graph, pool, stream, mode):
        """Records launches into `graph` with fixed addresses, and keeps their memory alive."""
        assert self._captured is None, "a capture is already in progress"
        launches = self._captured = []
        self.events.append("begin capture")
        try:
            yield
        finally:
            self._captured = None
            self.end_capture()

        def replay():
            self.replays += 1
            assert [launch() for launch in launches] == [SUCCESS] * len(launches)

        graph.launches = replay

    def end_capture(self):
        self.events.append("end capture")

    def record_storage(self, address, storage):
        self.storages.pop(address, None)
        self.storages[address] = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self._pool += [] if self._captured is None else [storage]

    def find_storage_range(self, address):
        """Returns the latest storage range that contains `address`, which may be a view's."""
        latest_first = reversed(self.storages.values())
        return next(((start, end) for start, end in latest_first if start <= address < end), None)

    def _draw_permutation(self, count):
        return self._random.sample(range(count), count)


class _Graph:
    def replay(self):
        self.launches()


def _make_cuda_graph_patches(gpu):
    """Yields mocks of the CUDA graph API, which a CPU build of PyTorch lacks."""
    cuda = mock.MagicMock(
        CUDAGraph=_Graph,
        graph=gpu.capture_launches,
        current_stream=lambda *_: gpu.stream,
        is_current_stream_capturing=lambda: False,
    )
    # Only that module's view of torch changes, so Dynamo still finds no GPU.
    yield mock.patch.object(
        cuda_graphs,
        "torch",
        mock.Mock(wraps=torch, cuda=cuda, Tag=torch.Tag, strided=torch.strided),
    )
    for name in ("clearCublasWorkspaces", "endAllocateToPool", "releasePool"):
        note = functools.partial(lambda name, *_: gpu.events.append(name), name)
        yield mock.patch.object(torch._C, f"_cuda_{name}", note, create=True)


def _make_gpu_layout(shape, strides, dtype, device, is_complex, make=importing.Layout):
    """Replaces `device` with cuda:0, so that the compiler lowers and plans as for a GPU."""
    return make(shape, strides, dtype, "cuda:0", is_complex)


@contextlib.contextmanager
def emulate_gpu(device=H100, seed=0):
    """Inside the `with` block, every kernel is compiled for `device` and runs in the emulator."""
    gpu = MockDriver(device, seed)
    to_ptx, data_ptr = Device.compile_to_ptx, torch.Tensor.data_ptr
    load = cuda_kernels.load_cuda_kernels

    def record_ptx(self, source):
        ptx = to_ptx(self, source)
        gpu.sources[ptx] = source
        return ptx

    def record_data_ptr(tensor):
        gpu.record_storage(data_ptr(tensor), tensor.untyped_storage())
        return data_ptr(tensor)

    def wrap_with_bounds(kernel):
        def launch(*arguments):
            gpu.ranges = set(filter(None, map(gpu.find_storage_range, arguments)))
            return kernel(*arguments)

        return launch

    patches = [
        mock.patch.object(cuda_driver, "driver", gpu),
        mock.patch.object(cuda_driver, "get_current_stream", lambda index: gpu.stream),
        *_make_cuda_graph_patches(gpu),
        mock.patch.object(importing, "Layout", _make_gpu_layout),
        mock.patch.dict(PRELUDE, empty_cuda=lambda *form: PRELUDE["empty_cpu"](*form[:-1])),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(Device, "compile_to_ptx", record_ptx),
        mock.patch.object(torch.Tensor, "data_ptr", record_data_ptr),
        mock.patch.object(
            cuda_kernels,
            "load_cuda_kernels",
            lambda *args: list(map(wrap_with_bounds, load(*args))),
        ),
        mock.patch.dict(os.environ, SPOTWELD_CACHE_DIR=""),
    ]
    with contextlib.ExitStack() as stack:
        cuda_driver.get_context.cache_clear()
        stack.callback(cuda_driver.get_context.cache_clear)
        for patch in patches:
            stack.enter_context(patch)
        yield gpu
