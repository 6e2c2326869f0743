"""The sampler, against transformers' processors in float64."""

import pytest
import torch

from jit_kernel.ops.decode import sample

from ..suite.maker import Maker

transformers = pytest.importorskip("transformers", reason="needs transformers")

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def choose(logits, marks=None, statuses=sample.UNFINISHED, draws=False, **options):
    """The state after one step."""
    (batch, vocabulary), device = logits.shape, logits.device
    state = torch.tensor([[-1], [0], [5], [9]], device=device).repeat(1, batch)
    state[1] = torch.as_tensor(statuses)
    if marks is None:
        marks = torch.zeros(batch, sample.marks_width(vocabulary), dtype=torch.uint8, device=device)
    if draws:
        seeds = torch.randint(2**62, [batch]).to(device)
        options |= {"seeds": seeds, "candidates": torch.empty(batch, vocabulary, dtype=torch.int64, device=device)}
    report = torch.full([2, batch], -1, pin_memory=logits.is_cuda)
    sample.OP.routes[False](
        *sample.OP.arguments_from(logits=logits, state=state, marks=marks, report=report, **options)
    )
    assert (state[2] == 6).all() and (state[3] == 10).all() and torch.equal(state[:2].cpu(), report)
    return state.cpu()


def distribution(scores, options):
    scores = scores.cpu().double()
    for name, warper in WARPERS.items():
        scores = warper(options[name])(None, scores) if name in options else scores
    return scores.softmax(-1)


def check_case(seed, device, layout, vocabulary=None):
    m = Maker(seed, device, layout)
    dtype, batch = m.pick(torch.bfloat16, torch.float16, torch.float32), m.pick(1, 3)
    vocabulary = vocabulary or m.pick(1, 7, 96, 1001, 9000)
    logits = m.normal([batch, vocabulary], dtype, mean=m.pick(0, -12), std=3)
    marks = torch.randint(8, [batch, sample.marks_width(vocabulary)], generator=m.generator, dtype=torch.uint8)
    marks[:, 0] = 0
    options = {"penalty": m.pick(1.0, 2.0, 0.5), "bans": m.pick(False, True)}
    scores, given = logits.cpu().double(), marks[:, :vocabulary]
    penalised = torch.where(scores < 0, scores * options["penalty"], scores / options["penalty"])
    scores = torch.where(given & sample.SEEN != 0, penalised, scores)
    scores = scores.masked_fill((given & sample.BANNED != 0) & options["bans"], -torch.inf)
    if seed % 2:
        options |= {"draws": True, "temperature": m.pick(0.6, 5.0), "top_k": m.pick(1, 5, 50, 2000, 10**6)}
        options |= {name: value for name, value in (("top_p", 0.8), ("min_p", 0.1)) if m.pick(False, True)}
    tokens, statuses = choose(logits, after := marks.to(device, copy=True), **options)[:2, :, None]
    if seed % 2:  # of equal scores at a cut, torch's sort may keep any
        least = scores.masked_fill(distribution(scores, options) == 0, torch.inf).amin(1, keepdim=True)
        assert (scores.gather(1, tokens) >= least).all()
    else:
        assert torch.equal(tokens, scores.argmax(1, keepdim=True))
    assert torch.equal(statuses == sample.FINISHED, marks.gather(1, tokens) & sample.STOPS != 0)
    assert torch.equal(after.cpu(), marks.scatter(1, tokens, marks.gather(1, tokens) | sample.SEEN))
    assert m.unchanged_except()


@pytest.mark.parametrize("seed", range(24))
def test_random_cases(kernel_device, seed):
    check_case(seed, kernel_device, "odd" if seed % 3 == 0 else "dense")


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [50257, 151936, 262144])
def test_real_vocabularies(vocabulary):
    for seed in range(8):
        check_case(seed, "cuda", "dense", vocabulary)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"top_k": 3},
        {"top_k": 1500, "temperature": 9.0},
        {"top_p": 0.5},
        {"top_p": 0.0},
        {"min_p": 0.2, "temperature": 1.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(kernel_device, options, has_ties):
    is_real = kernel_device == "cuda"
    draws, vocabulary = (20000, 3000) if is_real else (60, 1600 if options.get("top_k", 0) > 1024 else 40)
    row = torch.randn(1, vocabulary) * 2
    row = row.round() if has_ties else row
    tokens = choose(row.to(kernel_device).expand(draws, -1), draws=True, **options)[0]
    # Tokens of one score are one class, since a cut may keep any of them. Only as many may come up as it keeps.
    wanted, classes = distribution(row, options)[0], row[0].unique(return_inverse=True)[1]
    assert (
        classes[tokens.unique()].bincount(minlength=vocabulary) <= classes[wanted > 0].bincount(minlength=vocabulary)
    ).all()
    gaps = (classes[tokens].bincount(minlength=vocabulary) / draws - classes.bincount(wanted, vocabulary)).cumsum(0)
    assert gaps.abs().max() < 1.95 / draws**0.5  # Kolmogorov's bound at one in a thousand
    if is_real and has_ties and "top_p" not in options:
        best = (row[0] == row[0].topk(3).values[-1]).nonzero()[:, 0]
        assert torch.isin(best, tokens).all()


def test_a_finished_row_gets_padding_and_one_with_no_distribution_says_so(kernel_device):
    logits = torch.randn(4, 16, device=kernel_device)
    logits[1, 3], logits[2], logits[3, 5] = torch.nan, -torch.inf, 100
    statuses = [sample.FINISHED, *[sample.UNFINISHED] * 3]
    tokens, after = choose(logits, statuses=statuses, draws=True, pad=77)[:2].tolist()
    assert (tokens[0], tokens[3]) == (77, 5)
    assert after == [sample.FINISHED, sample.NO_DISTRIBUTION, sample.NO_DISTRIBUTION, sample.UNFINISHED]
    assert torch.equal(choose(logits)[0], logits.argmax(1).cpu())
