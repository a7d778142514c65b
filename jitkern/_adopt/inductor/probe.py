"""A program that prints what a new worker here would put into its keys, for `warm --check`."""

import json

from jitkern._adopt.inductor import needs
from jitkern._adopt.inductor.installation import prepare_import, versions
from jitkern._adopt.inductor.settings import all_settings, variables
from jitkern._compilers.triton import triton_release


def _report() -> dict[str, object]:
    from torch._inductor import config

    report = {"versions": versions(), "variables": variables(), "settings": all_settings()}
    machine = needs.of_cpp_kernel()
    if triton_release():
        machine |= needs.of_triton_kernel()
        with config.patch(emulate_precision_casts=True):
            machine["toolkit's libdevice"] = needs.of_triton_kernel()["libdevice"]
    return {**report, "machine": machine}


if __name__ == "__main__":
    prepare_import()
    print(json.dumps(_report()))
