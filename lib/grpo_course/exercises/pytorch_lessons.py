"""The checks that need PyTorch: lesson 04's loss in its parts, and the later lessons' changes to it."""

import torch
from torch import Tensor

from grpo_course.exercises.checking import Check
from grpo_course.exercises.tensor_checking import formula


def _pick(table: Tensor, tokens: Tensor) -> Tensor:
    return table.gather(-1, tokens[..., None])[..., 0]


def _centred(rewards: Tensor) -> Tensor:
    return rewards - rewards.mean(1, keepdim=True)


def _kl(logp: Tensor, ref_logp: Tensor) -> Tensor:
    return (ref_logp - logp).exp() - (ref_logp - logp) - 1


def _gain(log_ratio: Tensor, advantages: Tensor, low: float = 0.8, high: float = 1.2) -> Tensor:
    ratio = log_ratio.exp()
    return torch.min(ratio * advantages[:, None], ratio.clamp(low, high) * advantages[:, None])


def _by_token(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()


def _by_reply(values: Tensor, mask: Tensor) -> Tensor:
    return ((values * mask).sum(1) / mask.sum(1)).mean()


def _reply_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)


def _only(logits: Tensor, allowed: Tensor) -> Tensor:
    return logits.masked_fill(~allowed, -torch.inf)


def _to_go(rewards: Tensor) -> Tensor:
    return rewards.flip(1).cumsum(1).flip(1)


SIGN = "The sign is the wrong way round. An optimiser makes the loss smaller."
PADDING = "Padding must count for nothing, in the sum and in what you divide it by."
CHECKS: dict[str, Check] = {
    "token_logprobs": formula(
        "logits tokens",
        lambda logits, tokens: _pick(logits.log_softmax(-1), tokens),
        {
            "Those are logits. Normalise them over the vocabulary first.": _pick,
            "Those are probabilities. Take their logs.": lambda x, t: _pick(x.softmax(-1), t),
            "Normalise over the vocabulary, the last dimension.": lambda x, t: _pick(x.log_softmax(1), t),
        },
    ),
    "reinforce_loss": formula(
        "logp advantages mask",
        lambda logp, advantages, mask: -_by_token(advantages[:, None] * logp, mask),
        {
            SIGN: lambda logp, a, mask: _by_token(a[:, None] * logp, mask),
            PADDING: lambda logp, a, mask: -(a[:, None] * logp).mean(),
            "Divide by the number of real tokens.": lambda logp, a, mask: -(a[:, None] * logp * mask).mean(),
        },
    ),
    "group_advantages": formula(
        "rewards",
        lambda rewards: _centred(rewards) / (rewards.std(1, keepdim=True) + 1e-4),
        {
            "Now divide by each group's spread.": _centred,
            "Use each row's own spread, not the batch's.": lambda r: _centred(r) / (r.std() + 1e-4),
            "Each row has its own mean.": lambda r: (r - r.mean()) / (r.std(1, keepdim=True) + 1e-4),
        },
    ),
    "kl_term": formula(
        "logp ref_logp",
        _kl,
        {
            "The ratio is the reference's probability over the model's.": lambda logp, ref: _kl(ref, logp),
            "That estimate can be negative. Use all three terms.": lambda logp, ref: logp - ref,
        },
    ),
    "clipped_loss": formula(
        "logp old_logp advantages mask",
        lambda logp, old, advantages, mask: -_by_token(_gain(logp - old, advantages), mask),
        {
            SIGN: lambda logp, old, a, mask: _by_token(_gain(logp - old, a), mask),
            PADDING: lambda logp, old, a, mask: -_gain(logp - old, a).mean(),
            "Nothing is clipped.": lambda logp, old, a, mask: (
                -_by_token((logp - old).exp() * a[:, None], mask)
            ),
            "A move the wrong way is never clipped: take the smaller product.": lambda logp, old, a, mask: (
                -_by_token((logp - old).exp().clamp(0.8, 1.2) * a[:, None], mask)
            ),
        },
    ),
    "token_advantages": formula(
        "advantages mask",
        lambda scores, mask: (scores - scores.mean())[:, None] * mask,
        {
            "Subtract the group's mean.": lambda scores, mask: scores[:, None] * mask,
            "The environment's tokens get 0.": lambda s, mask: (s - s.mean())[:, None].expand_as(mask),
            "Take the mean over episodes, so that a long one counts no more.": lambda s, mask: (
                (s[:, None] - _by_token(s[:, None], mask)) * mask
            ),
        },
    ),
    "preference_loss": formula(
        "logp old_logp",
        lambda better, worse: -(better - worse).sigmoid().log().mean(),
        {
            "It should fall as the better reply pulls ahead.": lambda better, worse: (
                -(worse - better).sigmoid().log().mean()
            ),
            "Take the mean, not the sum.": lambda better, worse: -(better - worse).sigmoid().log().sum(),
        },
    ),
    "reward_to_go": formula(
        "rewards",
        _to_go,
        {
            "That adds up the past, which a reply can't change. Add from the end.": lambda r: r.cumsum(1),
            "A turn's own reward counts too.": lambda r: _to_go(r) - r,
            "The sums are right, but in reverse order.": lambda r: _to_go(r).flip(1),
        },
    ),
    "constrained_logprobs": formula(
        "logits allowed tokens",
        lambda logits, allowed, tokens: _pick(_only(logits, allowed).log_softmax(-1), tokens),
        {
            "Those are the odds with no constraint. Mask first, and then normalise.": lambda x, _, t: _pick(
                x.log_softmax(-1), t
            ),
            "A logit of 0 still has some probability. Use minus infinity.": lambda x, allowed, t: _pick(
                (x * allowed).log_softmax(-1), t
            ),
        },
    ),
    "leave_one_out": formula(
        "rewards",
        lambda rewards: _centred(rewards) * rewards.shape[1] / (rewards.shape[1] - 1),
        {"Leave the reply's own reward out of its baseline.": _centred},
    ),
    "mean_of_means": formula(
        "logp mask",
        _by_reply,
        {
            "That is the mean over all tokens. Average within each reply first.": _by_token,
            PADDING: lambda values, mask: (values * mask).mean(),
        },
    ),
    "dapo_loss": formula(
        "logp old_logp advantages mask",
        lambda logp, old, advantages, mask: -_by_token(_gain(logp - old, advantages, high=1.28), mask),
        {
            "Raise the upper clip to 1.28.": lambda logp, old, a, mask: (
                -_by_token(_gain(logp - old, a), mask)
            ),
            "Average over all the batch's tokens at once.": lambda logp, old, a, mask: (
                -_by_reply(_gain(logp - old, a, high=1.28), mask)
            ),
        },
    ),
    "sequence_ratio": formula(
        "logp old_logp mask",
        lambda logp, old, mask: _reply_mean(logp - old, mask).exp()[:, 0],
        {
            "Divide by the reply's length before you take the exponential.": lambda logp, old, mask: (
                ((logp - old) * mask).sum(1).exp()
            ),
            "Average the logs, not the ratios.": lambda logp, old, m: _reply_mean((logp - old).exp(), m)[
                :, 0
            ],
            PADDING: lambda logp, old, mask: (logp - old).mean(1).exp(),
        },
    ),
    "mean_entropy": formula(
        "logits mask",
        lambda logits, mask: _by_token(-(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1), mask),
        {PADDING: lambda logits, mask: -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()},
    ),
    "zero_std_share": formula(
        "rewards",
        lambda rewards: (rewards.std(1) < 1e-6).float().mean(),
        {"Count a group as dead whatever its equal rewards are.": lambda r: (r == 0).all(1).float().mean()},
    ),
    "sft_loss": formula(
        "logits tokens mask",
        lambda logits, tokens, mask: (
            -_by_token(_pick(logits[:, :-1].log_softmax(-1), tokens[:, 1:]), mask[:, 1:])
        ),
        {
            "The logits at one position predict the next token. Shift them.": lambda x, t, mask: (
                -_by_token(_pick(x.log_softmax(-1), t), mask)
            ),
            "Shift the mask with the tokens: it says which of them count.": lambda x, t, mask: (
                -_by_token(_pick(x[:, :-1].log_softmax(-1), t[:, 1:]), mask[:, :-1])
            ),
        },
    ),
}
