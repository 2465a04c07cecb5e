"""Ask real llama.cpp the run's test prompts, and count the replies that are the run's own."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import torch

from grpo_course.core.agent import Agent
from grpo_course.exports.gguf.ask import Server
from grpo_course.exports.questions import Question, reply_room
from grpo_course.support.errors import CourseError

PROGRAM = "llama-server"
STARTING_SECONDS = 300
# The run's KV cache was fp32. With the same precision, fewer near-ties resolve differently.
FP32_CACHE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


@dataclass(frozen=True)
class Check:
    """With `checked` at 0, llama.cpp was not found. Each count is of test prompts."""

    checked: int = 0
    same: int | None = None  # the reply, by ask.py
    same_prompt: int | None = None  # the prompt's tokens
    by_grammar: int | None = None  # the reply, under reply.gbnf
    differences: list[dict[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.checked:
            return f"It was not tried, as llama.cpp's {PROGRAM} is not on the PATH."
        said = [f"llama.cpp gives the run's own greedy reply to {self.same} of {self.checked} test prompts."]
        if self.same_prompt != self.checked:
            said.append(f"Only {self.same_prompt} of the prompts came to the same tokens as in the run.")
        if self.by_grammar is not None:
            said.append(f"With reply.gbnf in place of ask.py, {self.by_grammar} are the same.")
        return " ".join(said)


@contextmanager
def serving(file: Path, context: int, extra_options: Sequence[str] = FP32_CACHE) -> Iterator[Server]:
    """Run llama-server for `file` on a free loopback port, until the block ends."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c {context} -np 1 -t {torch.get_num_threads()}"
    command = [PROGRAM, "-m", str(file), *options.split(), *extra_options]
    address = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + STARTING_SECONDS
            while not _is_ready(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise OSError(" ".join(log.read().decode(errors="replace").split())[-400:])
                time.sleep(0.1)
            yield Server(address)
        finally:
            process.kill()


def _is_ready(address: str) -> bool:
    try:
        return httpx.get(f"{address}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def compare(file: Path, agent: Agent, questions: Sequence[Question], grammar: str | None) -> Check:
    """`grammar` is the constraint of every question, if there is one."""
    if not shutil.which(PROGRAM):
        return Check()
    room = reply_room(agent, questions)
    prompts = [agent.encode(question.messages) for question in questions]
    same_prompt = 0
    by_grammar = list[bool]()
    differences = []

    def text_of(reply: list[int]) -> str:
        return agent.decode([*reply, agent.tokenizer.eos_token_id]).text

    try:
        with serving(file, max(map(len, prompts)) + room + 256) as server:
            for question, own in zip(questions, prompts, strict=True):
                prompt = server.encode(question.messages)
                same_prompt += prompt == own
                if question.schema:
                    reply = server.constrained(prompt, room, agent.vocabulary.constraint(question.schema))
                else:
                    reply = server.greedy(prompt, room, agent.stop)
                if grammar:
                    options = {"grammar": grammar, "max_tokens": room, "temperature": 0}
                    response = server.post("/v1/chat/completions", messages=question.messages, **options)
                    by_grammar.append(question.agrees(response["choices"][0]["message"]["content"]))
                if not question.agrees(text := text_of(reply)):
                    differences.append(
                        {"prompt": question.turn.prompt, "run": question.turn.reply, "gguf": text}
                    )
    except OSError as failure:
        raise CourseError(
            f"{file} is written, but {PROGRAM} failed with it: {failure}. Update llama.cpp, and try it again."
        ) from failure
    count = len(questions)
    return Check(
        count,
        count - len(differences),
        same_prompt,
        sum(by_grammar) if len(by_grammar) == count else None,
        differences,
    )
