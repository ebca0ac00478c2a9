"""CuTe DSL writes an exported file's tensor maps itself. Its host code runs here, up to the launch."""

import subprocess
import sys

import torch

from tests.export.running import exported
from tests.support import kernels

# Prints bit 85 of the first operand's map, for each view of it.
SCRIPT = """
import ctypes, torch
import submission as s
from cutlass._mlir.execution_engine import ExecutionEngine

def launch(config, function, arguments):
    maps = [ctypes.cast(arguments[i], ctypes.POINTER(ctypes.c_uint64)) for i in range(3)]
    (own,) = (words for words in maps if words[0] == a.data_ptr())
    print(own[1] >> 21 & 1)
    return 0

receive = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))(launch)

def load(entry):
    compiled = s.cute.compile(s.enter, s.Int64(0), entry, options="--gpu-arch sm_100a")
    engine = ExecutionEngine(compiled.ir_module)
    for line in str(compiled.ir_module).splitlines():
        if line.startswith("  llvm.func @_cu"):
            engine.raw_register_runtime(line[13 : line.index("(")], ctypes.cast(receive, ctypes.c_void_p))
    host = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.raw_lookup(compiled.function_name))

    def start(words, kept=engine):
        address, status = ctypes.c_char_p(words), ctypes.c_int()
        host((ctypes.c_void_p * 2)(ctypes.addressof(address), ctypes.addressof(status)))

    return start

s.MATMUL.load = s.functools.cache(load)
s.processors_of, s.start_on = lambda device: 148, lambda device, start, words: start(words)
memory = torch.empty(2**20, dtype=torch.bfloat16)
for rows, stride in (1025, 8), (255, 256), (256, 256):
    a = memory.as_strided((rows, 256), (stride, 1))
    s.custom_kernel((a, torch.empty(128, 256, dtype=a.dtype), torch.empty(rows, 128, dtype=a.dtype)))
"""


def product(data):
    matmul(*data)


matmul = kernels.matmul._with_schedule("sm_100a", m=128, n=128, split_k=1)


def test_bit_85_is_set_only_with_128_kib_behind_the_base(tmp_path):
    data = [torch.empty(shape, dtype=torch.bfloat16) for shape in ((256, 256), (128, 256), (256, 128))]
    (tmp_path / "submission.py").write_text(exported(product, "sm_100a", data).text)
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "0", "1"], done.stderr
