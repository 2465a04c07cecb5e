"""Ask this folder's model, through llama.cpp's server, as the run that trained it did.

    llama-server -m model.gguf
    python ask.py "A prompt"

It adds the run's system prompt, tools and constraint, which are in `defaults.json`. For a constraint, it
needs: pip install llguidance transformers
"""

import argparse
import json
import urllib.request
from collections.abc import Container
from pathlib import Path
from typing import Any


class Server:
    def __init__(self, address: str = "http://127.0.0.1:8080") -> None:
        self.address = address
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.address + path, json.dumps(body).encode(), headers)
        with self._opener.open(request, timeout=600) as response:
            return json.load(response)

    def encode(self, messages: list[dict[str, Any]]) -> list[int]:
        """By the chat template and the tokenizer that are in the GGUF file."""
        tools = {"tools": messages[0]["tools"]} if "tools" in messages[0] else {}
        text = self.post("/apply-template", messages=messages, **tools)["prompt"]
        return self.post("/tokenize", content=text, add_special=False, parse_special=True)["tokens"]

    def likeliest(self, tokens: list[int], allowed: Container[int] | None = None) -> int:
        """The next token, read from the model's odds.

        The server fails on a reply that is not whole UTF-8, as one token may not be. So it is made to say
        something harmless, which doesn't change the odds that it reports.
        """
        harmless = {"n_predict": 1, "temperature": 0, "logit_bias": [["a", 1000]]}
        for count in (20, 1000, 10**6):
            result = self.post("/completion", prompt=tokens, n_probs=count, **harmless)
            for option in result["completion_probabilities"][0]["top_logprobs"]:
                if allowed is None or option["id"] in allowed:
                    return option["id"]
        raise ValueError("The server's model has none of the allowed tokens. Is it this folder's?")

    def greedy(self, prompt: list[int], most: int, ends: Container[int]) -> list[int]:
        """A reply, without the token that ends it."""
        reply: list[int] = []
        while len(reply) < most and (token := self.likeliest(prompt + reply)) not in ends:
            reply.append(token)
        return reply

    def constrained(self, prompt: list[int], most: int, constraint: Any) -> list[int]:
        """The model is asked only where it has a choice. It never learned to write the rest."""
        reply = list(constraint.opening.forced)
        choice = constraint.opening.choice
        for _ in range(most):
            if not choice:
                break
            token = self.likeliest(prompt + reply, set(choice.allowed.tolist()))
            stretch = choice.after(token)
            reply += [token, *stretch.forced]
            choice = stretch.choice
        return [token for token in reply if token != constraint.vocabulary.end]

    def decode(self, reply: list[int]) -> str:
        return self.post("/detokenize", tokens=reply)["content"]


def main() -> None:
    folder = Path(__file__).parent
    defaults = json.loads((folder / "defaults.json").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(description="Print the model's greedy reply to a prompt.")
    parser.add_argument("prompt")
    parser.add_argument("--server", default="http://127.0.0.1:8080")
    parser.add_argument("--system", default=defaults["system"])
    parser.add_argument("--schema", type=Path, help="this turn's, if the legal choices change")
    parser.add_argument("--history", type=Path, help="a JSON list of the messages that precede the prompt")
    args = parser.parse_args()
    schema = json.loads(args.schema.read_text(encoding="utf-8")) if args.schema else defaults["schema"]
    if defaults["constrained"] and schema is None:
        parser.error("--schema FILE is required, because this model's schema changes from turn to turn.")
    if args.schema and not defaults["constrained"]:
        parser.error("--schema is not supported, because this model was trained without a constraint.")

    messages = [{"role": "system", "content": args.system}] if args.system else []
    messages += json.loads(args.history.read_text(encoding="utf-8")) if args.history else []
    messages.append({"role": "user", "content": args.prompt})
    if defaults["tools"]:
        messages[0]["tools"] = defaults["tools"]
    server = Server(args.server)
    try:
        prompt = server.encode(messages)
    except OSError as failure:
        parser.exit(2, f"No answer from {args.server} ({failure}). Start: llama-server -m model.gguf\n")
    if schema is not None:
        from constraints import Vocabulary
        from transformers import AutoTokenizer

        constraint = Vocabulary(AutoTokenizer.from_pretrained(folder / "tokenizer")).constraint(schema)
        reply = server.constrained(prompt, defaults["reply_tokens"], constraint)
    else:
        reply = server.greedy(prompt, defaults["reply_tokens"], defaults["ends"])
    print(server.decode(reply))


if __name__ == "__main__":
    main()
