"""Reads a cubin's line information with NVIDIA's disassembler."""

import importlib.metadata
import re
import subprocess
import tempfile


def places_of(cubin, opcode):
    """The file and line of each instruction of that name."""
    program = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.run([program, "-g", "-c", file.name], capture_output=True, text=True, check=True).stdout
    parts = re.findall(r'//## File "(.*?)", line (\d+)(.*?)(?=//##|\Z)', text, re.DOTALL)
    return {(name, int(line)) for name, line, code in parts if re.search(rf"\b{opcode}\b", code)}
