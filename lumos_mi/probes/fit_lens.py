"""`fit_lens`: a tuned lens, by regression on the last layer's state and then by descent on the KL divergence."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.core.folds import text_groups
from lumos_mi.core.progress import track
from lumos_mi.core.settings import Seeded, option, takes
from lumos_mi.core.stats import means, wide
from lumos_mi.models import devices
from lumos_mi.models.interventions import Read, points
from lumos_mi.models.lens import TunedLens
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.prompts.inputs import Given, as_prompts
from lumos_mi.prompts.rows import Row

_FEWEST_TEXTS = 10
_BATCH = 128
_MOST_CHECKED, _MOST_TESTED = 256, 512
# In units of the mean variance of a state's coordinates.
_PENALTIES = (1.0, 0.1, 0.01, 0.001)
_RATE = 0.1


@dataclass(frozen=True)
class LensSettings(Seeded):
    model: Any
    texts: Sequence[Given]
    _: KW_ONLY
    steps: int = option(
        50,
        f"Steps of descent for each layer, on {_BATCH} tokens each. They take most of the time.",
        least=0,
        most=100_000,
    )
    max_tokens: int = option(
        16_384, "The most tokens to fit on. Every layer's state is held for each.", least=_BATCH, most=1 << 20
    )
    max_length: int = option(128, "Only this many tokens of each text are used.", least=1, most=131_072)


class _Tokens(NamedTuple):
    states: Float[Tensor, "token layer d_model"]
    texts: Int[np.ndarray, "token"]


class _Map(NamedTuple):
    weight: Float[Tensor, "d_model d_model"]
    bias: Float[Tensor, "d_model"]

    def __call__(self, states: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return states @ self.weight + self.bias


@takes(LensSettings)
def fit_lens(settings: LensSettings) -> TunedLens:
    """Train a tuned lens, which reads each layer through a map of its own, and so sees further than the logit lens.

    A tenth of the texts choose among the maps that were tried, and another tenth measure the result.

    Args:
        texts: Texts or chats like those that the lens will read. A few hundred paragraphs are enough.
    """
    texts = as_prompts(settings.texts, "text")
    if (distinct := len(set(map(str, texts)))) < _FEWEST_TEXTS:
        raise InputError(f"A lens needs at least {_FEWEST_TEXTS} different texts, and there are {distinct}.")
    model, rng = as_model(settings.model), np.random.default_rng(settings.seed)
    if model.encoder_layers or model.is_edited:
        raise InputError("A lens is fitted on a decoder-only model as it is, outside `model.edit`.")
    rows = [row.until(settings.max_length - 1) for row in model.encode([_opening(text, settings) for text in texts])]
    rows = list(dict(zip(text_groups([model.decode(row.ids) for row in rows]), rows, strict=True)).values())
    rows, tenth = [rows[index] for index in rng.permutation(len(rows))], -(-len(rows) // 10)
    if len(rows) < _FEWEST_TEXTS:
        raise InputError(f"Only {len(rows)} of the texts differ in their first {settings.max_length} tokens.")
    checking, training = rows[tenth : 2 * tenth], _enough(rows[2 * tenth :], settings.max_tokens)
    tested = _read(model, rows[:tenth], _MOST_TESTED, rng, besides=[*_enough(checking, 16 * _MOST_CHECKED), *training])
    checked = _read(model, checking, _MOST_CHECKED, rng, besides=training).states
    fitting = _read(model, training, settings.max_tokens, rng).states

    layers, device = range(model.n_layers - 1), _device(model, len(fitting))
    checked, final = checked.to(device), fitting[:, -1].to(device)
    batches = torch.from_numpy(np.resize(rng.permutation(len(fitting)), (settings.steps, _BATCH)))
    starts = [_regressed(fitting[:, layer].to(device), final, checked[:, layer], checked[:, -1]) for layer in layers]
    descended = _descended(model, starts, fitting, batches)
    unchanged = _Map(torch.eye(model.d_model, device=device), torch.zeros(model.d_model, device=device))
    candidates = [[unchanged] * len(layers), [start for start, _ in starts], descended]
    best = np.stack([_divergence(model, maps, checked).mean(0) for maps in candidates]).argmin(0)
    maps = [candidates[choice][layer] for layer, choice in enumerate(best)]

    tuned, logit = (_divergence(model, own, tested.states.to(device)) for own in (maps, candidates[0]))
    table = []
    for layer in layers:
        columns = np.c_[tuned[:, layer], logit[:, layer], logit[:, layer] - tuned[:, layer]]
        found = dict(zip(("tuned", "logit", "gain"), means(columns, tested.texts, settings.seed), strict=True))
        table.append({"layer": layer} | wide(found) | {"n": len(columns)})
    about = {key: value for key, value in model.describe().items() if key in ("name", "fingerprint")}
    meta = {"model": about, "settings": settings.saved(), "tokens": len(fitting), "divergence": table}
    weights, biases = (torch.stack([own.cpu() for own in part]) for part in zip(*maps, strict=True))
    return TunedLens(weights, biases, meta)


def _device(model: Model, tokens: int) -> torch.device:
    """The model's GPU, if it has room for the maps, their optimiser and one layer's states."""
    needed = 4 * model.d_model * (10 * model.n_layers * model.d_model + 16 * tokens)
    has_room = devices.has_float64(model.device) and needed < devices.free_memory(model.device) / 2
    return model.device if has_room else torch.device("cpu")


def _opening(text: Given, settings: LensSettings) -> Given:
    """Enough of a long document for its first tokens, so that it need not fit the model's context."""
    return text[: 6 * settings.max_length] if isinstance(text, str) else text


def _enough(rows: Sequence[Row], tokens: int) -> Sequence[Row]:
    return rows[: int(np.searchsorted(np.cumsum([len(row.ids) for row in rows]), tokens)) + 1]


def _openings(rows: Sequence[Row]) -> dict[int, tuple[int, int]]:
    """A row and a position for each different run of first tokens, under its hash."""
    return {
        key: (index, position)
        for index, row in enumerate(rows)
        for position, key in enumerate(accumulate(row.ids, lambda *both: hash(both)))
    }


def _read(
    model: Model, rows: Sequence[Row], most: int, rng: np.random.Generator, besides: Sequence[Row] = ()
) -> _Tokens:
    """Every layer's state at up to `most` tokens. A shared opening counts once, or never if `besides` has it."""
    rows, taken = _enough(rows, 16 * most), _openings(besides)
    if not (fresh := [point for key, point in _openings(rows).items() if key not in taken]):
        raise InputError("The texts that were held out are only the openings of others. Give texts that differ more.")
    at = rng.permutation(points(fresh))[:most]
    return _Tokens(model.read(rows, Read("resid_post", range(model.n_layers), at)).float(), at[:, 0])


def _weighted(states: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model+1"]:
    """Each state with a 1 for the bias, scaled to a typical length, since a few are hundreds of times longer."""
    lengths = states.norm(dim=1, keepdim=True).clamp_min(1e-12)
    return torch.cat([states / lengths, lengths.median() / lengths], 1)


def _regressed(
    states: Float[Tensor, "n d_model"],
    final: Float[Tensor, "n d_model"],
    checked: Float[Tensor, "m d_model"],
    checked_final: Float[Tensor, "m d_model"],
) -> tuple[_Map, _Map]:
    """The ridge regression of the last state's direction, drawn towards a multiple of the identity.

    The final norm ignores a state's length. The second map whitens the states, which makes descent much faster.
    """
    x, y, typical = _weighted(states).double(), _weighted(final)[:, :-1].double(), states.norm(dim=1).median()
    width = y.shape[1]
    centre = torch.linalg.lstsq(x[:, -1:], torch.cat([x[:, :-1], y], 1)).solution[0].split(width)
    x, y = x[:, :-1] - x[:, -1:] * centre[0], y - x[:, -1:] * centre[1]
    slope = (x * y).sum() / x.square().sum()
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    moments, size = axes.T @ (x.T @ (y - slope * x) / len(x)), final.norm(dim=1).median()

    def as_map(weight: Tensor, offset: Tensor | float, scale: Tensor | float) -> _Map:
        return _Map((weight * scale / typical).float(), ((offset - centre[0] @ weight) * scale).float())

    found = []
    for penalty in _PENALTIES:
        weight = slope * torch.eye(width, device=x.device) + axes @ (
            moments / (variances + penalty * variances.mean())[:, None]
        )
        found.append(as_map(weight, centre[1], size))
    likeness = [torch.cosine_similarity(own(checked), checked_final).mean() for own in found]
    whitening = axes / (width * (variances + variances.mean())).sqrt()
    return found[int(torch.stack(likeness).argmax())], as_map(whitening, 0.0, 1.0)


def _descended(
    model: Model,
    starts: Sequence[tuple[_Map, _Map]],
    states: Float[Tensor, "token layer d_model"],
    batches: Int[Tensor, "step token"],
) -> list[_Map]:
    """Each regression, plus a correction that reads the whitened states. All layers see the same batches."""
    device, final = starts[0][0].weight.device, _weighted(states[:, -1])[:, :-1]
    spread = float(final.std(0).median() * states[:, -1].norm(dim=1).median())
    corrections = [[torch.zeros_like(own, requires_grad=True) for own in start] for start, _ in starts]
    optimiser = torch.optim.Adam([own for pair in corrections for own in pair], _RATE * spread, eps=1e-12)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, len(batches))
    for batch in track(batches, "Tuning the lens", unit="step"):
        chosen = states[batch].to(device)
        wanted = model.logits(chosen[:, -1], to=device).float().softmax(-1)
        for layer, ((start, whiten), (weight, bias)) in enumerate(zip(starts, corrections, strict=True)):
            with torch.enable_grad():
                own = chosen[:, layer]
                logits = model.logits(start(own) + whiten(own) @ weight + bias, to=device).float()
                slope = (logits.detach().softmax(-1) - wanted) / len(batch)
                weight.grad, bias.grad = torch.autograd.grad(logits, [weight, bias], slope)
        optimiser.step()
        schedule.step()
    return [
        _Map(start.weight + whiten.weight @ weight.detach(), start.bias + whiten.bias @ weight.detach() + bias.detach())
        for (start, whiten), (weight, bias) in zip(starts, corrections, strict=True)
    ]


def _divergence(
    model: Model, maps: Sequence[_Map], states: Float[Tensor, "token layer d_model"]
) -> Float[np.ndarray, "token map"]:
    found = []
    for part in states.split(_BATCH):
        wanted = model.logits(part[:, -1], to=part.device).log_softmax(-1)
        given = (model.logits(own(part[:, layer]), to=part.device).log_softmax(-1) for layer, own in enumerate(maps))
        found.append(torch.stack([(wanted.exp() * (wanted - own)).sum(-1) for own in given], 1))
    return torch.cat(found).cpu().double().numpy()
