"""The README beside a GGUF file: how to serve it so that it replies as it did in the run's test."""

from grpo_course.exports.gguf.check import Check
from grpo_course.exports.prompt_format import PromptFormat

OPENING = """# A model for llama.cpp

`model.gguf` holds the trained weights in fp32, the tokenizer and the chat template. `report.json` has the
metrics and hyperparameters. The base model's licence applies.

{check}

## llama.cpp

```
llama-server -m model.gguf
python ask.py "A prompt"{schema_option}
```

`ask.py` is greedy, as the run's test was, and adds the system prompt and any tools from `defaults.json`.
`--history FILE` adds earlier turns or examples, as a JSON list of messages.
For a smaller file, run `llama-quantize model.gguf small.gguf Q8_0`. That changes some replies.
"""
CHANGING_CONTEXT = """
In training, each case had its own system prompt or example messages. Those are data, and are not included.
Pass yours with `--system` and `--history`.
"""
CONSTRAINT = """
**It needs its constraint.** It was trained with one token sequence for each reply, and never learned the
tokens that the constraint forces. `ask.py` allows exactly the tokens that the run did, and for that needs
`pip install llguidance transformers`.

A JSON Schema (`json_schema`, `response_format`, or Ollama's `format`) is a different constraint. It allows
white space that the model never saw, which can cost most of the score. Ollama accepts no other kind, so there
is no Modelfile.
"""
CHANGING_SCHEMA = """
The schema changes from turn to turn, so none is included. Before each turn, save the environment's
`reply_schema()` as `turn_schema.json`.
"""
GRAMMAR = """
`reply.gbnf` is the same constraint as a grammar over tokens. With it, any OpenAI client can call
`/v1/chat/completions`. Send `system` from `defaults.json` as the system message.

```
llama-server -m model.gguf --grammar-file reply.gbnf --temp 0
```
"""
OLLAMA = """
## Ollama

```
ollama create trained -f Modelfile
ollama run trained "A prompt"
```
"""
TOOLS = """
The model is shown its tools. If a reply is a call, run it, and send its result as a user's message, between
`<tool_response>` and `</tool_response>`.
"""


def make_readme(check: Check | None, prompt_format: PromptFormat, has_grammar: bool) -> str:
    schema_option = " --schema turn_schema.json" if prompt_format.schema_varies else ""
    parts = [
        OPENING.format(check=check or "It has not been checked in llama.cpp.", schema_option=schema_option),
        CHANGING_CONTEXT if prompt_format.context_varies else "",
        CONSTRAINT if prompt_format.is_constrained else OLLAMA,
        CHANGING_SCHEMA if prompt_format.schema_varies else "",
        GRAMMAR if has_grammar else "",
        TOOLS if prompt_format.tools else "",
    ]
    return "".join(parts)
