"""`jitkern doctor`: what a worker on this machine would find, and what is wrong with it."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal, NamedTuple

import typer

from jitkern import __version__
from jitkern._adopt._shared import startup
from jitkern._base.environment import ADOPT, BACKEND_NAMES, BACKENDS, PACKAGES, PROVIDE, chosen
from jitkern._base.errors import CompileError, DriverError, RemoteError
from jitkern._base.settings import NO_HOME, VARIABLES, Settings, current_settings
from jitkern._cli.contents import read_all
from jitkern._cli.options import AsJson, CacheDir
from jitkern._cli.output import print_json, print_table
from jitkern._compilers.process import CompilerProcess
from jitkern._compilers.toolchain import TOOLCHAINS, Toolchain, toolchain
from jitkern._cuda import driver
from jitkern._declare.languages import language_of
from jitkern._manifest.format import read_manifest, read_or_start
from jitkern._model.arch import OLDEST, arch_name, arch_names
from jitkern._model.key import Key
from jitkern._model.kinds import KINDS
from jitkern._model.signature import Arg
from jitkern._storage.store import Store, local_stores


class Finding(NamedTuple):
    status: Literal["ok", "note", "problem"]
    subject: str
    detail: str


class _Machine(NamedTuple):
    cuda: tuple[int, int] | None  # the newest that the driver supports
    archs: Sequence[int]


def doctor(as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """Check the driver, devices, compilers and caches. Changes nothing."""
    findings = list(_examine())
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(Finding._fields, findings)
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)


def _examine() -> Iterator[Finding]:
    yield Finding("ok", "jitkern", f"{__version__} on Python {sys.version.split()[0]}")
    findings, machine = _devices()
    yield from findings
    try:
        settings, adopted = current_settings(), startup.chosen_names()
        provided, backends = chosen(PROVIDE, PACKAGES), chosen(BACKENDS, BACKEND_NAMES)
    except ValueError as error:
        yield Finding("problem", "settings", str(error))
        return
    if adopted:
        yield Finding("ok", "adoption", ", ".join(adopted))
    yield from _packages(provided)
    if backends:
        yield Finding("ok", "back ends", ", ".join(backends))
    variables = [*VARIABLES.values(), ADOPT, PROVIDE, BACKENDS]
    for name in sorted(os.environ.keys() - variables):
        if name.startswith("JITKERN_"):
            known = ", ".join(variables)
            yield Finding("note", "settings", f"{name} has no effect; the settings are {known}")
    yield from _compilers(settings, machine)
    if settings.cache_dir is None:
        yield Finding("note" if settings.cache_layers else "problem", "cache", NO_HOME)
    for store in local_stores(settings):
        yield from _store(store, settings, machine)
    if settings.remote:
        yield _remote(settings.remote, settings.remote_timeout)
    if settings.strict:
        yield _strict(settings, machine)
    if settings.record:
        yield _record(settings.record)
    yield from map(_trust, settings.trust)


def _packages(provided: Sequence[str]) -> Iterator[Finding]:
    for name, version in PACKAGES.items():
        spec = PathFinder.find_spec(name)
        installed = spec and spec.origin and os.path.dirname(spec.origin)
        if name in provided:
            hidden = f", in place of the package in {installed}" if installed else ""
            yield Finding("ok", name, f"provided by jitkern as {version}{hidden}")
        elif installed:
            yield Finding("ok", name, f"the package in {installed}, as {PROVIDE} does not name it")


def _devices() -> tuple[list[Finding], _Machine]:
    try:
        cuda = driver.driver_version()
        devices = [driver.device_facts(i) for i in range(driver.query("cuDeviceGetCount"))]
    except DriverError as error:
        return [Finding("note", "driver", f"{error}. Warming needs none.")], _Machine(None, ())
    findings = [Finding("ok", "driver", "supports CUDA {}.{}".format(*cuda))]
    for ordinal, device in enumerate(devices):
        detail = f"{device.name}, {arch_name(device.arch)}"
        if device.arch < OLDEST:
            findings.append(Finding("problem", f"cuda:{ordinal}", f"{detail}: below sm_{OLDEST}"))
        else:
            findings.append(Finding("ok", f"cuda:{ordinal}", detail))
    return findings, _Machine(cuda, sorted({d.arch for d in devices if d.arch >= OLDEST}))


def _compilers(settings: Settings, machine: _Machine) -> Iterator[Finding]:
    with CompilerProcess() as process:
        for name in TOOLCHAINS:
            if (found := toolchain(name)) is None:
                advice = f"install {KINDS[name].install} to compile; cached kernels need none"
                yield Finding("note", name, f"not installed: {advice}")
                continue
            version, faults = next(found.versions()), list(_faults(found, process, machine))
            for fault in faults:
                yield Finding("note" if settings.strict else "problem", name, f"{version} {fault}")
            if not faults:
                yield Finding("ok", name, version)


def _faults(found: Toolchain, process: CompilerProcess, machine: _Machine) -> Iterator[str]:
    try:
        archs = process.probe(found.name)
    except CompileError as error:
        yield f"does not work: {error}"
        return
    if lacking := [arch for arch in machine.archs if arch not in archs]:
        yield f"is too old for {arch_names(lacking)}; upgrade it"
    # With no GPU, the arch of the Hopper kernels.
    for arch in [a for a in machine.archs if a in archs] or [90]:
        try:
            built_for = process.compile(_probe(found, arch)).cuda_version
        except CompileError as error:
            yield f"does not work: {error}"
            return
        if machine.cuda and not driver.can_load(built_for):
            cuda = machine.cuda[0]
            what = f"its code for {arch_name(arch)} needs CUDA {built_for}"
            advice = KINDS[found.name].driver_advice(cuda)
            yield f"is too new for a CUDA {cuda} driver: {what}. {advice}"
            return


def _probe(found: Toolchain, arch: int) -> Key:
    file, options, text = found.probe
    options, args = language_of(Path(file)).options(options), (Arg("x", "pointer", "bfloat16", 2),)
    return Key("probe", arch, found.name, "probe", options, {file: text}, args=args)


def _store(store: Store, settings: Settings, machine: _Machine) -> Iterator[Finding]:
    folder = store.directory
    is_cache = folder == settings.cache_dir
    subject = "cache" if is_cache else "layer"
    if is_cache and (fault := _unwritable(folder)):
        detail = f"{folder} cannot be written ({fault}), so what is compiled would be lost"
        yield Finding("note" if settings.strict else "problem", subject, detail)
    if not os.path.isdir(folder):
        if is_cache and not os.path.exists(folder):
            yield Finding("ok", subject, f"{folder}: not made yet")
        else:
            yield Finding("problem", subject, f"{folder} is not a directory")
        return
    if folder.stat().st_mode & stat.S_IWOTH:
        risk = "any user can write to it, and so run code on the GPU; remove that right"
        yield Finding("problem", subject, f"{folder}: {risk}")
    try:
        yield from _contents(store, subject, machine)
    except OSError as error:
        yield Finding("problem", subject, f"{folder} cannot be read: {error}")


def _contents(store: Store, subject: str, machine: _Machine) -> Iterator[Finding]:
    archs, size, sound, faults, too_new = set(), 0, 0, [], set()
    ours = set(map(arch_name, machine.archs))
    for path, entry in read_all(store):
        if isinstance(entry, Exception):
            faults.append(f"{path}: {entry}")
            continue
        sound, size = sound + 1, size + len(entry.encode())
        archs.add(entry.recipe["arch"])
        if entry.recipe["arch"] in ours and not driver.can_load(entry.cuda_version):
            too_new.add(f"{entry.built_by} for CUDA {entry.cuda_version}")
    held = f" for {', '.join(sorted(archs))}" if archs else ""
    yield Finding("ok", subject, f"{store.directory}: {sound} entries{held}, {size / 1e6:.1f} MB")
    if faults:
        advice = "see `jitkern verify`"
        yield Finding("problem", subject, f"{len(faults)} unusable, as {faults[0]}; {advice}")
    for builder in sorted(too_new):
        advice = "upgrade the driver, or warm with an older compiler"
        yield Finding("problem", subject, f"the driver cannot load what {builder} built; {advice}")


def _unwritable(folder: Path) -> str | None:
    """Why a trial write fails, if it does. Permissions miss a read-only or full disk."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return error.strerror
    return None


def _remote(url: str, timeout: float) -> Finding:
    from jitkern._storage.remote import Remote

    remote = Remote(url, timeout)
    try:
        if not remote.exists():
            return Finding("note", "shared tier", f"{remote} is empty or absent")
        return Finding("ok", "shared tier", f"{remote}: {len(remote.sizes())} entries")
    except RemoteError as error:
        return Finding("problem", "shared tier", str(error))


def _strict(settings: Settings, machine: _Machine) -> Finding:
    stores = local_stores(settings)
    cold = [a for a in machine.archs if not any(s.has_arch(arch_name(a)) for s in stores)]
    if cold and not settings.remote:
        command = " ".join(["jitkern warm", *(f"--arch {arch_name(arch)}" for arch in cold)])
        detail = f"nothing is cached for {arch_names(cold)}, so every kernel would miss"
        return Finding("problem", "strict mode", f"{detail}; run `{command}`")
    return Finding("ok", "strict mode", "on; `jitkern warm --check` finds what would miss")


def _trust(path: Path) -> Finding:
    try:
        read_manifest(path)
    except ValueError as error:
        return Finding("problem", "trust", str(error))
    return Finding("ok", "trust", f"workers may run the artifacts that {path} lists")


def _record(path: Path) -> Finding:
    if fault := _unwritable(path.parent):
        return Finding("problem", "recording", f"{path} cannot be written: {fault}")
    try:
        rows = sum(map(len, read_or_start(path).rows.values()))
    except (ValueError, OSError) as error:
        return Finding("problem", "recording", str(error))
    return Finding("ok", "recording", f"{path}: {rows} rows")
