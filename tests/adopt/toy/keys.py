import shutil

from jitkern._compilers.builds import file_sha256
from jitkern._compilers.toolchain import Toolchain
from jitkern._model.key import Key
from jitkern._model.kinds import Kind


class Cc(Toolchain):
    name, backend = "cc", f"{__package__}.backend"

    @classmethod
    def find(cls):
        return cls() if shutil.which("cc") else None

    def versions(self):
        yield file_sha256(shutil.which("cc"))[:12]


class SharedLibrary(Kind):
    name, toolchain, backend = "toy", "cc", f"{__package__}.backend"
    install, to_record = "a C compiler", "Record this call"


def key_of(op, text):
    return Key(op, 0, "toy", op, {}, {"toy.c": text})
