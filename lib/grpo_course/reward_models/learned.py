"""A reward model: a text encoder with one output, which predicts what will come of a reply."""

import random
import string
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer, DistilBertConfig
from transformers.utils import logging

from grpo_course.core.episodes import Episode
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Term
from grpo_course.reward_models.labelled_states import LabelledState, by_position
from grpo_course.settings.profiles import TINY
from grpo_course.support.errors import CourseError, get_first_line
from grpo_course.support.files import atomic_path

BATCH = 32
POSITIONS_PER_STEP = 5
CONTRAST = 4.0  # how much more it matters to rank one position's replies than to value the position


class RewardModel:
    """Scores run from 0 to 1. One that is `blind` sees the reply alone, and is the control."""

    def __init__(self, model: Any, tokenizer: Any, blind: bool = False) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.blind = blind

    @classmethod
    def new(cls, base: str, device: str = "cpu", seed: int = 0, blind: bool = False) -> "RewardModel":
        """A pretrained encoder, by its Hub name or folder, with an untrained head."""
        torch.manual_seed(seed)
        model, tokenizer = _tiny() if base == TINY else _read(base, num_labels=1)[:2]
        return cls(model.to(device), tokenizer, blind)

    @classmethod
    def load(cls, folder: str | Path, device: str = "cpu") -> "RewardModel":
        """A trained one. A model with no head, or the wrong one, is an error and never scores."""
        if not (Path(folder) / "config.json").is_file():
            raise CourseError(f"There is no reward model in {folder}: config.json is missing.")
        model, tokenizer, missing = _read(str(folder))
        if missing or model.config.num_labels != 1:
            raise CourseError(f"{folder} is not a reward model: it needs a trained head with one output.")
        return cls(model.to(device), tokenizer)

    def save(self, folder: str | Path) -> None:
        with atomic_path(folder) as partial:
            self.model.save_pretrained(partial)
            self.tokenizer.save_pretrained(partial)

    def encode(self, states: Sequence[str], replies: Sequence[str]) -> Any:
        """A pair that is too long loses the end of its state. A reply is never cut."""
        limit = min(self.model.config.max_position_embeddings, self.tokenizer.model_max_length)
        longest = max(map(len, self.tokenizer(list(replies), verbose=False)["input_ids"]))
        if longest > limit - 2:
            raise CourseError(f"A reply takes {longest} tokens, and the reward model reads only {limit}.")
        return self.tokenizer(
            [""] * len(states) if self.blind else list(states),
            list(replies),
            truncation="only_first",
            max_length=limit,
            padding=True,
            return_token_type_ids=getattr(self.model.config, "type_vocab_size", 0) > 1,
            return_tensors="pt",
        ).to(self.model.device)

    @torch.no_grad()
    def score(self, states: Sequence[str], replies: Sequence[str]) -> list[float]:
        pairs = list(zip(states, replies, strict=True))
        waiting = iter(sorted(dict.fromkeys(pairs), key=lambda pair: len("".join(pair))))
        scores: dict[tuple[str, str], float] = {}
        while batch := list(islice(waiting, BATCH)):
            scores.update(zip(batch, self._predict(*zip(*batch, strict=True)).tolist(), strict=True))
        return [scores[pair] for pair in pairs]

    def term(self, weight: float = 1.0) -> Term:
        """This model as a term of the training reward."""

        def learned(episodes: Sequence[Episode], replies: Sequence[Reply]) -> list[float]:
            texts = [e.env.restate(reply.text) for e, reply in zip(episodes, replies, strict=True)]
            return self.score([episode.prompt for episode in episodes], texts)

        return Term(learned, weight, batched=True)

    def fit(
        self,
        rows: Sequence[LabelledState],
        steps: int,
        learning_rate: float = 1e-4,
        seed: int = 0,
        on_step: Callable[[float], object] | None = None,
    ) -> None:
        """Regress on the labels, and more strongly on their differences within a position.

        GRPO only ever compares replies to one position. Labels outside 0 to 1 are rescaled to it.
        """
        low = min(0, *(row.reward for row in rows))
        high = max(1, *(row.reward for row in rows))
        positions = by_position(rows)
        rng = random.Random(seed)
        waiting = list[list[LabelledState]]()
        self.model.get_input_embeddings().requires_grad_(False)  # a third of the weights, and little to gain
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, fused=True)
        for step in range(steps):  # dropout stays off: its noise would swamp the differences
            while len(waiting) < POSITIONS_PER_STEP:
                waiting += rng.sample(positions, len(positions))
            groups = waiting[:POSITIONS_PER_STEP]
            waiting = waiting[POSITIONS_PER_STEP:]
            batch = [row for group in groups for row in group]
            predicted = self._predict([row.state_text for row in batch], [row.reply for row in batch])
            errors = predicted - predicted.new_tensor([(row.reward - low) / (high - low) for row in batch])
            within = torch.cat([part - part.mean() for part in errors.split(list(map(len, groups)))])
            loss = errors.square().mean() + CONTRAST * within.square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 10, 1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
            if on_step:
                on_step(loss.item())

    def _predict(self, states: Sequence[str], replies: Sequence[str]) -> torch.Tensor:
        return self.model(**self.encode(states, replies)).logits[:, 0].sigmoid()


def _read(source: str, **options: Any) -> tuple[Any, Any, Any]:
    logging.disable_progress_bar()
    level = logging.get_verbosity()
    logging.set_verbosity_error()  # a new head is expected, and `load` checks for one itself
    try:
        model, facts = AutoModelForSequenceClassification.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(source)
    except Exception as failure:  # the Hub, the network and the file readers each raise their own kinds
        cause = get_first_line(failure)
        raise CourseError(f"Can't load the reward model {source!r}: {cause}") from failure
    finally:
        logging.set_verbosity(level)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise CourseError(f"Can't load the reward model {source!r}: its tokenizer's files are missing.")
    return model, tokenizer, facts["missing_keys"]


def _tiny() -> tuple[Any, Any]:
    """One layer with random weights, which reads a letter at a time."""
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    tokens += [f"##{letter}" for letter in letters]
    tokenizer = BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}, model_max_length=512)
    config = DistilBertConfig(
        vocab_size=len(tokens), dim=32, hidden_dim=64, n_layers=1, n_heads=2, num_labels=1
    )
    return AutoModelForSequenceClassification.from_config(config), tokenizer
