"""Choosing one GGUF model among the many that a repository offers."""

import re
from collections.abc import Collection, Sequence

from magnitude.checkpoint.layout import gguf_models, listing, model_stem
from magnitude.errors import CheckpointError

# Publishers' labels, best default first. They choose a file; only its header says what it holds.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "BF16", "F16")
_LABEL = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|[A-Z]{2}FP4)\w*)", re.I)


def candidates(names: Collection[str], quant: str | None) -> list[str]:
    """A companion, such as a drafter beside its model, is one only if named in full."""
    return [quant] if quant and quant in names and quant.endswith(".gguf") else gguf_models(names)


def matching(models: Sequence[str], quant: str | None) -> list[str]:
    """The models that `quant` could mean: a label, a file name, or the end of one."""
    if quant is None:
        preferred = (found for label in _PREFERRED if (found := _labelled(models, label)))
        return next(preferred, list(models))
    wanted = model_stem(quant).upper()
    stems = {name: model_stem(name).upper() for name in models}
    ending = re.compile(rf"(?:^|[-._/]){re.escape(wanted)}$")
    return (
        [name for name in models if stems[name] == wanted]
        or _labelled(models, wanted)
        or [name for name in models if ending.search(stems[name])]
    )


def names_exactly(quant: str, name: str) -> bool:
    """Whether `quant` names the file in full, and not as Q4_K_M names UD-Q4_K_M."""
    wanted, stem = model_stem(quant).upper(), model_stem(name).upper()
    return wanted == _label(name) or wanted.rpartition("/")[2] == stem


def choose(repo: str, models: Sequence[str], quant: str | None) -> str:
    found = matching(models, quant)
    if len(found) == 1:
        return found[0]
    if not found:
        raise CheckpointError(f"{repo} has no {quant}. It offers: {_choices(models, models)}")
    raise CheckpointError(
        f"{repo} has several models{f' that match {quant}' if quant else ''}. "
        f"Add one of these after a colon: {_choices(found, models)}"
    )


def by_preference(models: Sequence[str]) -> list[str]:
    preferred = (name for label in _PREFERRED for name in _labelled(models, label))
    return list(dict.fromkeys([*preferred, *models]))


def short_name(name: str, models: Sequence[str]) -> str:
    """The shortest way to ask for one of `models`."""
    label = _label(name)
    return label if label and len(_labelled(models, label)) == 1 else model_stem(name)


def _label(name: str) -> str:
    labels: list[str] = _LABEL.findall(model_stem(name))
    return labels[-1].upper() if labels else ""


def _labelled(models: Sequence[str], label: str) -> list[str]:
    return [name for name in models if _label(name) == label]


def _choices(names: Sequence[str], models: Sequence[str]) -> str:
    return listing([short_name(name, models) for name in names])
