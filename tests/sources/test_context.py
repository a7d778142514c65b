"""The code around a library's kernel, in a package as tangled as a serving engine."""

from jitkern._sources.python_context import context_of
from tests.support.project import write


def test_it_stays_near_the_kernel(tmp_path):
    files = {f"engine/utils/part{n}.py": f"SIZE{n} = {n}" for n in range(5)}
    files |= {f"engine/chain{n}.py": f"from .chain{n + 1} import X\nX += {n}" for n in range(40)}
    files |= {
        "engine/__init__.py": "",
        "engine/utils/__init__.py": "".join(f"from .part{n} import *\n" for n in range(5)),
        "engine/shim.py": "if HAS:\n    import triton\nelse:\n    triton = Placeholder()",
        "engine/kernel.py": "from .utils import SIZE3\nfrom .shim import triton\n"
        "from .chain0 import X\n@triton.jit\ndef k():\n    return SIZE3 + X",
    }
    write(tmp_path, files)
    context = context_of(tmp_path / "engine/kernel.py", "engine.kernel", "k")
    assert {"SIZE3 = 3", "X += 0"} <= set(context)
    assert "X += 39" not in context and "Placeholder" not in str(context)
