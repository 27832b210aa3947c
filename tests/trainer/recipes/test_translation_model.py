import itertools

import pytest
import torch
from torch.nn import functional as F

from trainer.recipes.translation.dropout import Dropout, FeedForward
from trainer.recipes.translation.model import Transformer
from trainer.recipes.translation.pairs import pad
from trainer.recipes.translation.search import beam_search
from trainer.recipes.translation.smoothing import cross_entropy
from trainer.recipes.translation.vocabulary import END, START

SOURCES = [[4, END], [5, 4, 6, 6, 5, END], [6, 5, END], [4, 4, 5, 6, END]]


@pytest.fixture(params=range(3))
def model(request):
    torch.manual_seed(request.param)
    model = Transformer(7, layers=2, width=16, heads=2, feed_forward=16, dropout=0.1).double().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # large, so that sources get different translations
    return model


def log_odds(model, source, pieces):
    """Of what follows `pieces`, with no cache, no padding and no batch."""
    memory, mask = model.encode(torch.tensor([source]))
    states = model.decoder(model.embed(torch.tensor([[START, *pieces]])), mask, memory)
    return F.linear(states[0, -1], model.embedding.weight).log_softmax(0).tolist()


def plain_search(model, source, beam):
    live, ended = [(0.0, [])], []
    for length in range(1, 2 * len(source) + 11):
        scored = [(score, pieces, log_odds(model, source, pieces)) for score, pieces in live]
        ended += [((score + odds[END]) / length, pieces) for score, pieces, odds in scored if pieces]
        grown = itertools.product(scored, range(END + 1, 7))
        live = sorted(
            ((score + odds[new], [*pieces, new]) for (score, pieces, odds), new in grown), reverse=True
        )
        del live[beam:]
        if ended and max(ended)[0] >= live[0][0] / length:
            break
    return max(ended)[1]


@pytest.mark.parametrize("beam", [1, 4])
@torch.no_grad()
def test_batched_cached_search_finds_what_a_plain_one_does(model, beam):
    assert beam_search(model, pad(SOURCES), beam) == [plain_search(model, source, beam) for source in SOURCES]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("in_chunks", "rows", "dtype"),
    [(True, 600, torch.float32), (False, 600, torch.float32), (True, 1100, torch.float64)],  # two chunks
)
def test_cross_entropy_and_its_gradients_are_torchs(smoothing, in_chunks, rows, dtype):
    torch.manual_seed(0)
    states, weight = (torch.randn(size, 8, dtype=dtype, requires_grad=True) for size in (rows, 11))
    labels = torch.randint(11, (rows,))
    logits = states @ weight.T
    wanted = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    with torch.set_grad_enabled(in_chunks):
        sums = cross_entropy(states, weight, labels, smoothing)
    torch.testing.assert_close(sums.smoothed, wanted)
    torch.testing.assert_close(sums.nll, F.cross_entropy(logits, labels, reduction="sum"))
    assert sums.right == (logits.argmax(1) == labels).sum()
    if in_chunks:
        ours, torchs = (torch.autograd.grad(total / 7, (states, weight)) for total in (sums.smoothed, wanted))
        torch.testing.assert_close(ours, torchs)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(401, 999)
    dropped = Dropout(0.25)(ones)
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    gone = (dropped == 0).flatten()
    for lane in range(4):  # the four parts of a draw
        assert gone[lane::4].float().mean() == pytest.approx(0.25, abs=0.01)
    assert (gone[1:] & gone[:-1]).float().mean() == pytest.approx(0.25**2, abs=0.003)
    assert torch.equal(Dropout(0.25).eval()(ones), ones)


@pytest.mark.parametrize("compiling", [False, True])
def test_hidden_dropout_has_the_values_and_gradients_of_a_plain_mask(compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)  # takes the GPU's branch
    torch.manual_seed(0)
    block, x, hidden = FeedForward(8, 500, 0.25), torch.randn(5, 40, 8, requires_grad=True), []
    norm, widen, relu, narrow = block
    relu.register_forward_hook(lambda module, inputs, output: hidden.append(output))
    ours, active = block(x), widen(norm(x)).relu()
    kept = hidden[0] > 0
    assert kept.sum() / (active > 0).sum() == pytest.approx(0.75, abs=0.01)
    plain = narrow(active * kept / 0.75)
    torch.testing.assert_close(ours, plain)
    gradients = (torch.autograd.grad(y.square().mean(), [x, *block.parameters()]) for y in (ours, plain))
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(block.eval()(x), narrow(active))


def test_the_default_model_is_no_larger_than_opennmts():
    assert sum(p.numel() for p in Transformer(4000, 2, 128, 4, 512, 0.1).parameters()) == 1_432_576
