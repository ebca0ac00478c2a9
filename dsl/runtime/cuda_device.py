"""An NVIDIA GPU, through cuda-bindings, in the primary context that torch uses too."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from tilewright.runtime.build import BuiltLaunch, TensorMapArgument
from tilewright.runtime.chips import Chip
from tilewright.runtime.device import Device, Start, checked
from tilewright.runtime.toolchains import TENSOR_MAP_BYTES

_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", "f32": "FLOAT32", "f16": "FLOAT16", "bf16": "BFLOAT16"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
_LONG_ROW_BYTES = 2048
# Blackwell's bit 85 of a tensor map promises that many bytes after its base. Some drivers set it from the extents
# alone, and where rows overlap, loads then fault now and then. NVIDIA's notes on driver 595.71.05 say to clear it.
_BLACKWELL, _PROMISE_BIT, _PROMISED_BYTES = ("sm_10", "sm_11", "sm_12"), 85, 128 * 1024


@functools.cache
def _driver() -> Any:
    """It comes with an extra, so it is loaded only once a GPU needs it."""
    return importlib.import_module("cuda.bindings.driver")


class CudaDevice(Device):
    def __init__(self, device: torch.device, chip: Chip) -> None:
        super().__init__(device, chip)
        self.is_blackwell = chip.name.startswith(_BLACKWELL)
        checked(_driver().cuInit(0), "start")
        handle = checked(_driver().cuDeviceGet(self.index), f"find {device}")
        self.context = checked(_driver().cuDevicePrimaryCtxRetain(handle), f"open {device}")
        self.context_address = int(self.context)

    def driver_version(self) -> int:
        return int(checked(_driver().cuDriverGetVersion(), "give its version"))

    def enter(self) -> bool | None:
        # A new thread has no context, and one that works on another GPU has the wrong one.
        status, current = _driver().cuCtxGetCurrent()
        if not status and int(current) == self.context_address:
            return None
        checked(_driver().cuCtxPushCurrent(self.context), f"switch to {self.device}")
        return True

    def leave(self, token: bool) -> None:
        checked(_driver().cuCtxPopCurrent(), f"switch back from {self.device}")

    def load(self, code: bytes) -> Any:
        # A first call may come while a graph is being captured, which otherwise forbids calls that allocate.
        relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = checked(_driver().cuThreadExchangeStreamCaptureMode(relaxed), "relax graph capture")
        try:
            return checked(_driver().cuModuleLoadData(code), "load the kernel")
        finally:
            _driver().cuThreadExchangeStreamCaptureMode(mode)

    def prepare(self, launch: BuiltLaunch, pointers: ctypes.Array[ctypes.c_void_p]) -> Start:
        module = self.module(launch.binary)
        function = checked(_driver().cuModuleGetFunction(module, launch.entry.encode()), "find the kernel")
        limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(_driver().cuFuncSetAttribute(function, limit, launch.shared_bytes), "reserve shared memory")

        config, launch_kernel = _driver().CUlaunchConfig(), _driver().cuLaunchKernelEx
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        if attributes := _attributes(launch):
            config.attrs, config.numAttrs = attributes, len(attributes)
        address, last_stream = ctypes.addressof(pointers), -1

        def start(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream, last_stream = _driver().CUstream(stream), stream
            result = launch_kernel(config, function, address, 0)
            if result[0]:
                checked(result, "launch the kernel")

        return start

    def encoder(self, tensor_map: TensorMapArgument) -> Callable[[int], bytes]:
        shape = tensor_map.extents, tensor_map.strides, tensor_map.box
        geometry = _geometry(tensor_map.element_bytes, tensor_map.floats, shape, tensor_map.swizzle, self.is_blackwell)
        return functools.partial(_encode, geometry)


def _attributes(launch: BuiltLaunch) -> list[Any]:
    cluster, overlap = _driver().CUlaunchAttribute(), _driver().CUlaunchAttribute()
    cluster.id = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
    overlap.id = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    return [cluster] * (launch.cluster > 1) + [overlap] * launch.overlap


class _Geometry:
    """All of a tensor map but its address, as the driver's binding takes it. Its identity is a quick key."""

    def __init__(
        self, element_bytes: int, floats: str | None, shape: tuple[tuple[int, ...], ...], swizzle: int, blackwell: bool
    ) -> None:
        extents, strides, box = shape
        self.text = f"{extents=}, {strides=} and {box=}"
        self.type = getattr(
            _driver().CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENTS[floats or element_bytes]}"
        )
        self.rank = len(extents)
        reach_bytes = extents[0] * element_bytes + sum((x - 1) * y for x, y in zip(extents[1:], strides))
        self.clears_promise = blackwell and reach_bytes < _PROMISED_BYTES
        # Long rows stream up to 7% faster by the larger fetch. Beside a short one lies another block's data.
        fetched_bytes = 256 if extents[0] * element_bytes >= _LONG_ROW_BYTES else 128
        self.rest = (
            [_driver().cuuint64_t(extent) for extent in extents],
            # One dimension has no stride, but an empty list would reach the driver as a null pointer.
            [_driver().cuuint64_t(stride) for stride in strides or (0,)],
            [_driver().cuuint32_t(extent) for extent in box],
            [_driver().cuuint32_t(1)] * len(box),
            _driver().CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(_driver().CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[swizzle]}"),
            getattr(_driver().CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetched_bytes}B"),
            _driver().CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
        )


_geometry = functools.lru_cache(maxsize=4096)(_Geometry)


@functools.lru_cache(maxsize=16384)
def _encode(geometry: _Geometry, address: int) -> bytes:
    """A map depends on these alone, not on the memory that it describes, so a cached one is never stale."""
    result = _driver().cuTensorMapEncodeTiled(geometry.type, geometry.rank, address, *geometry.rest)
    if result[0]:
        checked(result, f"describe a tensor of {geometry.text} at {address:#x}")
    encoded = ctypes.string_at(result[1].getPtr(), TENSOR_MAP_BYTES)
    if geometry.clears_promise:
        return (int.from_bytes(encoded, "little") & ~(1 << _PROMISE_BIT)).to_bytes(TENSOR_MAP_BYTES, "little")
    return encoded
