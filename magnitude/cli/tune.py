"""magnitude tune"""

from magnitude.cli.options import Model
from magnitude.cli.terminal import write, write_table
from magnitude.loader.options import EngineOptions


def tune(model: Model, options: EngineOptions) -> None:
    """Tune a model's kernels again, as on first use, for up to 60 s, and show the gains."""
    from magnitude.loader.load import tune_model

    report = tune_model(model, options)
    if not report.run.kernels:
        write("No kernels were tuned: the backend has none, or tuning is turned off.\n")
        return
    kernels = [
        (
            kernel.name,
            f"{kernel.default_seconds * 1e3:.3f}",
            f"{kernel.tuned_seconds * 1e3:.3f}",
            _gain(kernel.default_seconds, kernel.tuned_seconds),
            str(kernel.tried),
            str(kernel.rejected),
            " ".join(f"{name}={value}" for name, value in kernel.choice.items()),
        )
        for kernel in report.run.kernels
    ]
    heading = ("kernel", "default ms", "tuned ms", "gain", "tried", "rejected", "choice")
    write_table([heading, *kernels], align="<>>>>><")
    write("\n")
    rates = [
        (
            rate.name,
            f"{rate.default_tok_s:.1f}",
            f"{rate.tuned_tok_s:.1f}",
            _gain(rate.tuned_tok_s, rate.default_tok_s),
        )
        for rate in report.rates
    ]
    write_table([("whole model", "default tok/s", "tuned tok/s", "gain"), *rates], align="<>>>")
    write(f"\nTuned in {report.seconds:.0f} s, covering {report.run.describe()}.\n")


def _gain(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}x" if denominator else "-"
