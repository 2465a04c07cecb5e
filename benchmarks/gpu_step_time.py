"""Time one GRPO step of free text on a CUDA GPU: SharedPrefixTrainer against Unsloth and stock TRL.

    python benchmarks/gpu_step_time.py [WORKLOAD:WEIGHTS:TRAINER ...] [--memory-gb 14]

Models have random weights, so nothing is downloaded and every completion has the full length. Each case has
its own process. All warm up at once, and then take their timed steps one at a time on an otherwise idle GPU.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

WARMUP_STEPS, TIMED_STEPS = 2, 2
PROMPT_TOKENS, GROUP_SIZE = 120, 8
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
MESSAGE_PREFIX = "benchmark: "  # tells a worker's messages from the output of libraries
SHAPE_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
)
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2, 64),
    "qwen2.5-3b": ("qwen2", 151936, 2048, 11008, 36, 16, 2, 128),
    "llama3.2-3b": ("llama", 128256, 3072, 8192, 28, 24, 8, 128),
    "tiny": ("qwen2", 1024, 64, 128, 2, 4, 2, 16),  # to try the script itself
}


@dataclass(frozen=True)
class Workload:
    shape: str
    prompt_count: int
    completion_tokens: int


WORKLOADS = {
    "0.5b": Workload("qwen2.5-0.5b", 4, 128),
    "3b": Workload("qwen2.5-3b", 1, 192),
    "3b-long": Workload("qwen2.5-3b", 1, 512),
    "llama": Workload("llama3.2-3b", 1, 192),
    "tiny": Workload("tiny", 2, 8),
}
DEFAULT_CASES = [
    *(
        f"{w}:{b}:{t}"
        for w in ("0.5b", "3b", "llama")
        for b in ("4bit", "fp16")
        for t in ("course", "unsloth")
    ),
    "llama:fp16:continuous",
    "3b-long:4bit:course",
]


def save_random_model(shape: str, directory: Path) -> None:
    import torch
    from grpo_course.models.tiny import tiny_tokenizer
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    config = AutoConfig.for_model(
        **dict(zip(SHAPE_FIELDS, SHAPES[shape], strict=True)),
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def load_model(directory: str, is_four_bit: bool, trainer_name: str) -> tuple[Any, Any]:
    import torch

    lora = {"r": 16, "lora_alpha": 32, "target_modules": PROJECTIONS}
    if trainer_name == "unsloth":
        from unsloth import FastLanguageModel

        model, tokenizer = FastLanguageModel.from_pretrained(
            directory, max_seq_length=1024, dtype=torch.float16, load_in_4bit=is_four_bit
        )
        return FastLanguageModel.get_peft_model(model, **lora), tokenizer
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    nf4 = {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": "float16",
    }
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)} if is_four_bit else {}
    model = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float16, device_map={"": 0}, **options
    )
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora)), AutoTokenizer.from_pretrained(
        directory
    )


def send_message(message: dict[str, Any]) -> None:
    print(f"\n{MESSAGE_PREFIX}{json.dumps(message)}", flush=True)


def run_worker(case: str, models_directory: Path, memory_gb: float | None) -> None:
    """Warm up, wait for a line on stdin, and then time the remaining steps."""
    workload_name, weights, trainer_name = case.split(":")
    workload = WORKLOADS[workload_name]
    import torch

    if memory_gb:
        torch.cuda.set_per_process_memory_fraction(memory_gb * 1e9 / torch.cuda.mem_get_info()[1])
    model, tokenizer = load_model(str(models_directory / workload.shape), weights == "4bit", trainer_name)
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    durations: list[float] = []

    class TimingCallback(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if len(durations) == WARMUP_STEPS:
                send_message({})
                sys.stdin.readline()
                torch.cuda.reset_peak_memory_stats()
            self.start_time = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            durations.append(time.perf_counter() - self.start_time)

    rng, lengths = random.Random(0), list[int]()

    def get_random_rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [rng.random() for _ in completion_ids]

    texts = (" ".join(str(rng.randrange(1000)) for _ in range(PROMPT_TOKENS)) for _ in range(64))
    prompts = [tokenizer.decode(tokenizer.encode(text)[:PROMPT_TOKENS]) for text in texts]
    continuous_batching = {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1, "use_cuda_graph": True},
    }
    config = GRPOConfig(
        output_dir="output",
        max_steps=WARMUP_STEPS + TIMED_STEPS,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=workload.prompt_count * GROUP_SIZE,
        gradient_accumulation_steps=1,
        max_completion_length=workload.completion_tokens,
        beta=0.0,
        learning_rate=1e-5,
        loss_type="dapo",
        mask_truncated_completions=False,
        optim="adamw_torch_fused",
        # Continuous batching casts the adapter to half precision, which fp16's loss scaler rejects.
        fp16=trainer_name != "continuous",
        bf16=trainer_name == "continuous",
        gradient_checkpointing=trainer_name == "unsloth",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **continuous_batching if trainer_name == "continuous" else {},
    )
    trainer_class = GRPOTrainer
    if trainer_name == "course":
        from grpo_course import SharedPrefixTrainer as trainer_class
    trainer = trainer_class(
        model=model,
        processing_class=tokenizer,
        args=config,
        reward_funcs=get_random_rewards,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=[TimingCallback()],
    )
    trainer.train()
    log = trainer.state.log_history[-2]
    send_message(
        {
            "step_seconds": [round(seconds, 3) for seconds in durations[WARMUP_STEPS:]],
            "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
            "completion_tokens": round(fmean(lengths), 1),
            "grad_norm": log["grad_norm"],
            "sampler_difference": log.get("sampling/logprob_difference"),
        }
    )


def receive_message(worker: subprocess.Popen[str], log_path: Path) -> dict[str, Any]:
    for line in worker.stdout or []:
        if line.startswith(MESSAGE_PREFIX):
            return json.loads(line.removeprefix(MESSAGE_PREFIX))
    return {"error": log_path.read_text()[-1500:]}


def run_cases(cases: list[str], directory: Path, options: list[str]) -> bool:
    """Print a line of JSON for each case, and return whether all of them ran."""
    import torch

    print(torch.cuda.get_device_name(), flush=True)
    for shape in {WORKLOADS[case.split(":")[0]].shape for case in cases}:
        save_random_model(shape, directory / shape)
    torch.cuda.empty_cache()
    workers = {}
    for index, case in enumerate(cases):
        (working_directory := directory / str(index)).mkdir()
        command = [sys.executable, str(Path(__file__).resolve()), case, "--worker", str(directory), *options]
        with (log_path := working_directory / "stderr").open("w") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            workers[case] = subprocess.Popen(command, cwd=working_directory, text=True, **pipes), log_path
    results = {case: receive_message(*workers[case]) for case in cases}
    for case, (worker, log_path) in workers.items():
        if "error" not in results[case] and worker.stdin:
            worker.stdin.close()
            results[case] = receive_message(worker, log_path)
        print(json.dumps({"case": case} | results[case]), flush=True)
    for worker, _ in workers.values():
        worker.wait()
    return not any("error" in result for result in results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    help_text = f"{'|'.join(WORKLOADS)} : 4bit|fp16 : course|unsloth|trl|continuous"
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help=help_text)
    parser.add_argument(
        "--memory-gb", type=float, help="limit each process's GPU memory, as on a smaller card"
    )
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.cases[0], arguments.worker, arguments.memory_gb)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            limit = ["--memory-gb", str(arguments.memory_gb)] if arguments.memory_gb else []
            sys.exit(not run_cases(arguments.cases, Path(temporary_directory), limit))
