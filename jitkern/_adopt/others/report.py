from jitkern._base.events import count, warn_once
from jitkern._base.settings import current_settings, log


def report(compiler: str, what: str, advice: str) -> None:
    """Count a compile that jitkern can neither keep nor forbid."""
    count("uncached", f"{compiler}: {what}")
    log.info("%s compiles %s", compiler, what)
    if current_settings().strict:
        fact = f"{compiler} compiles {what}, which strict mode cannot prevent"
        warn_once(compiler, f"{fact}. {advice}, or make this call before taking traffic.")
