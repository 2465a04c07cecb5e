"""A language model as a policy: show it a prompt, sample its reply, save what it has learned.

This is where text becomes tokens and back. Imitation, GRPO and the test all go through `messages` and
`encode`, so the model is tested on prompts of just the form that it was trained on.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from grpo_course.core.capabilities import Conversational
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Messages, Turn, chat
from grpo_course.core.replies import Reply
from grpo_course.engine import chat_templates
from grpo_course.engine.backends import UNSLOTH_CONTEXT, Backend
from grpo_course.engine.constraints import Constraint, Vocabulary
from grpo_course.engine.engines import StockEngine
from grpo_course.engine.fast.linear import fastest_precision
from grpo_course.engine.selection import make_engine
from grpo_course.support.errors import CourseError
from grpo_course.support.files import atomic_path, stamp, write_json

if TYPE_CHECKING:
    from grpo_course.settings.profiles import Profile

PLAY_FILE = "play.json"  # beside an adapter: how it was played in training


class Agent:
    """A model with its tokenizer. Called with episodes, it gives its greedy replies, so it is a policy."""

    def __init__(self, model: Any, tokenizer: Any, profile: "Profile", backend: Backend) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.profile = profile
        self.backend = backend
        self.engine = self.new_engine()
        self._as_json: Callable[[str], str] | None = None  # rewrites a tool call, once tools are in use
        ends = model.generation_config.eos_token_id
        self.stop = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    def new_engine(self) -> StockEngine:
        precision = self.profile.precision
        if precision == "auto":  # 4-bit weights have their own arithmetic, and `plain` by name means fp32
            by_name = self.profile.backend == "plain" and "backend" in self.profile.named
            free_to_choose = self.backend.name == "plain" and not by_name
            precision = fastest_precision(self.profile.device) if free_to_choose else "fp32"
        # Unsloth replaces the layers that the tree runs, and shares prefixes in its own way.
        return make_engine(
            self.model, self.profile.shared_prefixes and self.backend.name != "unsloth", precision
        )

    def constraint(self, env: Env) -> Constraint | None:
        """What the next reply is held to, if anything."""
        schema = env.reply_schema() if self.profile.decoding == "constrained" else None
        return None if schema is None else self.vocabulary.constraint(schema)

    def training_temperature(self, env: Env) -> float:
        """Free text is sampled cooler: at 1, most of what a small model writes is noise."""
        return self.profile.temperature * (1 if self.constraint(env) else self.profile.text_temperature)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    def __call__(self, episodes: Sequence[Episode], temperature: float = 0.0) -> list[Reply]:
        return [self.decode(tokens) for tokens in self.sample(episodes, temperature)[1]]

    def sample(
        self, episodes: Sequence[Episode], temperature: float, tape: bool = False
    ) -> tuple[list[list[int]], list[list[int]]]:
        """The tokens that each episode shows the model, and those that it replies with.

        `tape` says that a gradient pass over these replies will follow, so their activations are kept.
        """
        budget = max((self.profile.reply_budget(episode.env) for episode in episodes), default=0)
        encoded: dict[str, list[int]] = {}  # a group shares its prompt, and a chat template is slow
        prompts = []
        for messages in map(self.messages, episodes):
            if (key := repr(messages)) not in encoded:
                encoded[key] = self.encode(messages, budget)
            prompts.append(encoded[key])
        constraints = [self.constraint(episode.env) for episode in episodes]
        held = {"constraints": constraints} if any(constraints) else {}
        return prompts, self.engine.generate(prompts, budget, temperature, self.stop, tape, **held)

    def messages(self, episode: Episode) -> Messages:
        if isinstance(episode.env, Conversational):
            return episode.messages()
        return self.remember(episode.env.system_prompt, episode.prompt, episode.turns)

    def remember(self, system: str, prompt: str, past: Sequence[Turn]) -> Messages:
        """The prompt, after as many of the latest whole turns as fit in the profile's `history_tokens`."""
        messages = chat(system, prompt)
        if self.profile.history_tokens:
            limit = len(self._tokens(messages)) + self.profile.history_tokens
            for kept in range(1, len(past) + 1):
                if len(self._tokens(longer := chat(system, prompt, past[-kept:]))) > limit:
                    break
                messages = longer
        return messages

    def _tokens(self, messages: Messages) -> list[int]:
        if "tools" in messages[0] and not self._as_json:
            self._as_json = chat_templates.offer_tools(self.tokenizer, messages[0]["tools"])
        return chat_templates.encode(self.tokenizer, messages)

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its reply may have together, if the model states that."""
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if self.backend.name == "unsloth":
            limit = min(limit or UNSLOTH_CONTEXT, UNSLOTH_CONTEXT)
        return limit

    def encode(self, messages: Messages, room: int = 1) -> list[int]:
        """The tokens of a prompt. One that leaves no `room` for the reply is an error, and is never cut."""
        tokens = self._tokens(messages)
        limit = self.context_length
        if limit and len(tokens) + room > limit:
            raise CourseError(
                f"A prompt of {len(tokens)} tokens and a reply of {room} don't fit the {limit} that "
                f"{self.profile.model} reads. Lower max_reply_tokens or history_tokens, "
                "or shorten the prompt."
            )
        return tokens

    def encode_reply(self, text: str) -> list[int]:
        """With the token that ends a turn. A model that is never taught it never stops."""
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]

    def decode(self, tokens: Sequence[int]) -> Reply:
        """Only the closing token is dropped: any other special token stays, and counts as extra text."""
        ended = tokens[-1] in self.stop
        text = self.tokenizer.decode(tokens[:-1] if ended else tokens)
        return Reply(self._as_json(text) if self._as_json else text, not ended, tuple(tokens))

    def save(self, folder: str | Path) -> None:
        """Write a new folder: the adapter in PEFT's format, or the whole model after full fine-tuning."""
        with atomic_path(folder) as partial:
            try:
                if self.profile.full_finetuning:
                    self.model.save_pretrained(partial)
                    self.tokenizer.save_pretrained(partial)
                else:
                    self.model.save_pretrained(
                        partial, selected_adapters=["default"], save_embedding_layers=False
                    )
                    (partial / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
            except SafetensorError as failure:
                raise OSError(str(failure)) from failure
            played = {name: getattr(self.profile, name) for name in ("recipe", "decoding", "thinking")}
            write_json(partial / PLAY_FILE, stamp("play") | played | {"four_bit": self.backend.is_four_bit})
