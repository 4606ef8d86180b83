"""What a target's own compiler makes of the final model. It changes what is reported, and never the model."""

from dataclasses import replace

from quantizer.core.errors import ModelError
from quantizer.core.target import Target
from quantizer.pipeline.rewriting import Built
from quantizer.targets.ethos_u import EthosU


def with_compiler_figures(built: Built, target: Target) -> Built:
    if not isinstance(target, EthosU):
        return built
    from quantizer.runtimes import vela

    estimate = f"Ethos-U SRAM: at most {built.arena_bytes:,} bytes, by estimate"
    if not vela.is_installed():
        hint = "For Vela's own memory and time, run pip install ethos-u-vela"
        return replace(built, notes=(*built.notes, f"{estimate}. {hint}."))
    try:
        compiled = vela.compile_model(built.model.to_bytes())
    except ModelError as error:
        warning = f"Vela did not compile the model: {error}"
        return replace(built, warnings=(*built.warnings, warning), notes=(*built.notes, estimate))
    left = ", ".join(f"{count} {kind}" for kind, count in compiled.on_cpu.items())
    note = (
        f"Vela, for {vela.SYSTEM}: {compiled.sram_bytes:,} bytes of SRAM, {compiled.flash_bytes:,} of flash, "
        f"{compiled.milliseconds:.3g} ms a run{f', not counting the CPU ({left})' if left else ''}"
    )
    return replace(built, notes=(*built.notes, note), arena_bytes=compiled.sram_bytes)
