"""Why a model would not load, in one message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub
from safetensors import SafetensorError

from lumos_mi.core.errors import LumosError, ModelError, suggestion
from lumos_mi.models.aliases import ALIASES
from lumos_mi.models.devices import ran_out


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _reason(error: Exception, name: str) -> str:
    """transformers turns most failures into an OSError, so the hub's own error is looked for among its causes."""

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in _chain(error))

    if ran_out(error):
        return 'it does not fit in memory. Try stream=True, dtype="bfloat16" or device="auto".'
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which is never run. If you trust it, load it yourself and pass the model."
    if caused_by(hub.GatedRepoError):
        return "it is gated. Accept its terms on its Hugging Face page, and then run `hf auth login`."
    if caused_by(hub.RevisionNotFoundError):
        return "it has no such revision. Pythia's are named like step1000."
    if caused_by(hub.RepositoryNotFoundError) or caused_by(hub.HFValidationError):
        close = suggestion(name, ALIASES.values() if "/" in name else ALIASES)
        return f"the hub has no such model.{close} If it is private, run `hf auth login`."
    if caused_by(hub.LocalEntryNotFoundError) and not Path(name).is_dir():
        answer = next((cause for cause in _chain(error) if isinstance(cause, hub.HfHubHTTPError)), None)
        what = "could not be reached" if answer is None else f"answered {answer.response.status_code}"
        return f"it is not in the local cache, and the hub {what}. Check the name, the network and HF_HUB_OFFLINE."
    return str(error).strip().partition("\n")[0]


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except LumosError:
        raise
    except (OSError, ValueError, RuntimeError, MemoryError, SafetensorError) as error:
        label = name if revision is None else f"{name} at revision {revision}"
        raise ModelError(f"Could not load {label}: {_reason(error, name)}") from error
