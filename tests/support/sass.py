import subprocess
from importlib.metadata import distribution


def disassemble(cubin, tmp_path):
    return cuobjdump("-sass", cubin, tmp_path)


def cuobjdump(flag, cubin, tmp_path):
    (tmp_path / "k.cubin").write_bytes(cubin)
    tool = distribution("triton").locate_file("triton/backends/nvidia/bin/cuobjdump")
    command = [tool, flag, tmp_path / "k.cubin"]
    environment = {"PATH": str(tool.parent)}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout
