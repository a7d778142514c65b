"""How declared arguments become the parameters of a compiled kernel."""

from collections.abc import Sequence

from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Launch
from jitkern._model.signature import Arg


def parameter_codes(args: Sequence[Arg], launch: Launch) -> list[str]:
    """The `struct` code of each parameter."""
    codes = []
    for arg in args:
        if arg.kind == "tensor_map":
            rank = len(arg.box) if launch.tensor_map_extents else 0
            codes += ["128s", *"i" * rank, *"q" * rank]
        else:
            codes.append("Q" if arg.kind == "pointer" else str(DTYPES[arg.dtype].pack))
    return codes + ["Q"] * launch.hidden_pointers
