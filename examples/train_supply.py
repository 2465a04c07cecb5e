"""Train a model in an environment with GRPO, in plain TRL, and score it on held-out seeds before and after.

First it imitates a noisy teacher, which teaches it the form of a reply. Then GRPO compares its replies.
All that it takes from the course is the environment. Install the course for that, and then:

    pip install "trl>=1.14.2,!=1.15.0,<2" "transformers>=5.17,<6" "datasets>=4.8" peft
    python train_supply.py --help
    accelerate launch --multi_gpu --num_processes 2 train_supply.py    # with no GPU, two CPU processes

Where it departs from the run that `grpo-course export` wrote it from:
- The warm start is plain SFT on sampled replies. The run's was balanced by action and used the teacher's
  own odds, which teaches more in as many steps.
- States come from the noisy teacher's play, not the model's.
"""

import argparse
import copy
import json
import math
import os
import random
from pathlib import Path
from statistics import fmean

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from grpo_course import make_env
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
parser.add_argument("--steps", type=int, default=80, help="of GRPO")
parser.add_argument("--warm-steps", type=int, default=100, help="of imitation")
parser.add_argument("--prompts", type=int, default=4, help="in a step, over all processes")
parser.add_argument("--group-size", type=int, default=8, help="replies to each prompt")
parser.add_argument("--tests", type=int, default=30, help="held-out episodes to score")
parser.add_argument("--out", default="trained", help="a new folder for the result")
args = parser.parse_args()
RANK = int(os.environ.get("RANK", 0))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
if args.prompts % PROCESSES:
    parser.error(f"{PROCESSES} processes can't share {args.prompts} prompts. Change --prompts.")
if Path(args.out).exists() and any(Path(args.out).iterdir()):
    parser.error(f"{args.out} is in use. Choose another --out.")
set_seed(0)

# The model. LoRA trains a small change to its weights, and leaves them as they are.
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
END = tokenizer.eos_token_id
layers = model.config.get_text_config().num_hidden_layers
lora = LoraConfig(
    task_type="CAUSAL_LM",
    r=16,
    lora_alpha=32,
    target_modules=["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"],
    layers_to_transform=list(range(layers - math.ceil(0.4 * layers), layers)),  # the top ones
)
model = get_peft_model(model, lora)

ENV = make_env("supply", "starter")
REPLY_TOKENS = 52


class Game:
    """An episode under way, on its own copy of the environment."""

    def __init__(self, seed: int) -> None:
        self.env = ENV.fork()
        self.prompt = self.env.reset(seed)
        self.steps = []
        self.done = False

    def fork(self) -> "Game":
        other = copy.copy(self)
        other.env = self.env.fork()
        return other

    def messages(self) -> list[dict]:
        system = [{"role": "system", "content": self.env.system_prompt}] if self.env.system_prompt else []
        return [*system, {"role": "user", "content": self.prompt}]

    def play(self, reply: str) -> None:
        step = self.env.step(reply)
        self.steps = [*self.steps, step]  # a new list, as forks share the old one
        self.prompt = step.prompt
        self.done = step.done

    def earned(self, steps: list) -> float:
        return fmean(self.env.scaled(step.reward) if step.valid else 0.0 for step in steps)

    def score(self) -> float:
        score = self.env.score()
        return self.earned(self.steps) if score is None else float(score)


def greedy(prompts: list[list[dict]]) -> list[list[int]]:
    """The likeliest reply to each list of messages, as tokens, up to the one that ends it."""
    rows = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)
    batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
    options = {"max_new_tokens": REPLY_TOKENS, "do_sample": False, "repetition_penalty": 1.0}
    replies = model.generate(**batch, **options, eos_token_id=END)[:, batch["input_ids"].shape[1] :]
    return [reply[: reply.index(END) + 1] if END in reply else reply for reply in replies.tolist()]


def decode(reply: list[int]) -> str:
    """One that was cut off says nothing, or the model could be paid for never stopping."""
    return tokenizer.decode(reply[:-1]) if reply[-1] == END else ""


def teach(game: Game, rng: random.Random) -> str:
    """The teacher's reply, with some choices made at random: GRPO needs a model that tries other things."""
    action = game.env.scripts()["teacher"](game.env)
    return action if isinstance(action, str) else json.dumps(game.env.noisy(action, 0.6, rng)[0])


def state(seed: int) -> Game:
    """A turn drawn at random from a game."""
    rng = random.Random(seed)
    game = Game(seed)
    passed = []
    while not game.done:
        passed.append(game.fork())
        game.play(teach(game, rng))
    return rng.choice(passed)


def judge(start: Game, reply: str) -> float:
    """Play a reply on a fork, and play on: it may pay off only later."""
    game = start.fork()
    game.play(reply)
    step = game.steps[-1]
    if not step.valid:
        return -2.0  # below anything that a valid reply can earn
    while not game.done and len(game.steps) <= len(start.steps) + ENV.horizon:
        action = game.env.scripts()["heuristic"](game.env)
        game.play(action if isinstance(action, str) else json.dumps(action))
    reward = -1.0 if step.problems else 0.0  # such as words around the JSON
    reward += 1.0 * game.earned(game.steps[len(start.steps) :][: 1 + ENV.horizon])
    return reward


def environment(completion_ids: list[list[int]], seed: list[int], **_: object) -> list[float]:
    """The reward function. TRL gives it each reply, and the dataset's other columns."""
    starts = {own: state(own) for own in set(seed)}
    return [judge(starts[own], decode(reply)) for own, reply in zip(seed, completion_ids, strict=True)]


def report(when: str) -> None:
    """The mean score of greedy play on the run's test seeds. Each process takes a share."""
    model.eval()
    games = [Game(seed) for seed in ENV.seeds("test", args.tests)[RANK::PROCESSES]]
    while running := [game for game in games if not game.done][:16]:
        for game, reply in zip(running, greedy([game.messages() for game in running]), strict=True):
            game.play(decode(reply))
    scores = gather_object([game.score() for game in games])
    if RANK == 0:
        print(f"Held-out score {when} GRPO: {fmean(scores):.3f} on {len(scores)} episodes", flush=True)


GPU = torch.cuda.is_available()
# A CPU is fastest in fp32. On a GPU, fp16 gives a more accurate gradient than bf16.
COMMON = {"output_dir": args.out, "use_cpu": not GPU, "bf16": False, "fp16": GPU, "seed": 0}
COMMON |= {"gradient_checkpointing": False, "ddp_find_unused_parameters": False, "save_strategy": "no"}
seeds = random.Random(0)  # the first 1,000,000 seeds are for training

# The warm start. A model that never writes a valid reply gives GRPO nothing to compare.
games = [state(seeds.randrange(1_000_000)) for _ in range(args.warm_steps * 6)]
examples = [
    {"prompt": game.messages(), "completion": [{"role": "assistant", "content": teach(game, seeds)}]}
    for game in games
]
imitation = SFTConfig(
    max_steps=args.warm_steps,
    per_device_train_batch_size=max(1, 6 // PROCESSES),
    learning_rate=0.001,
    loss_type="nll",
    max_length=None,
    **COMMON,
)
SFTTrainer(model, imitation, processing_class=tokenizer, train_dataset=Dataset.from_list(examples)).train()

drawn = seeds.choices(range(1_000_000), k=args.steps * args.prompts)
train = Dataset.from_dict({"prompt": [state(seed).messages() for seed in drawn], "seed": drawn})
config = GRPOConfig(
    max_steps=args.steps,
    num_generations=args.group_size,
    per_device_train_batch_size=args.group_size,  # TRL counts replies: this is one group in each pass
    gradient_accumulation_steps=args.prompts // PROCESSES,
    max_completion_length=REPLY_TOKENS,
    temperature=1.0,  # replies must differ, or there is nothing to compare
    learning_rate=0.0005,
    warmup_steps=3,
    adam_beta2=0.99,
    loss_type="dapo",  # how the tokens' losses are averaged
    scale_rewards="batch",  # an advantage is a reward less its group's mean, over this spread
    beta=0.08,  # the weight of the KL term, against the model that GRPO starts from
    use_bias_correction_kl=False,
    disable_dropout=True,  # or the model that is trained is not the one that sampled
    logging_steps=1,
    **COMMON,
)
trainer = GRPOTrainer(
    model=model,
    args=config,
    processing_class=tokenizer,
    train_dataset=train,
    reward_funcs=[environment],
)
report("before")
trainer.train()
report("after")
trainer.save_model(args.out)
