"""A constraint as a llama.cpp grammar over tokens.

llama.cpp can make a grammar from a JSON Schema, but that one is over characters: it lets the model add white
space and spell the keys in other tokens, neither of which it met in training. This one allows just what the
run did.
"""

from grpo_course.engine.constraints import Constraint, Stretch

MOST_CHOICES = 3000


def token_grammar(constraint: Constraint) -> str | None:
    """None if the replies are too many to list, or hold part of a character, which stops llama.cpp."""
    end = constraint.vocabulary.end
    spelling = constraint.vocabulary.spelling
    rules: dict[str, str] = {}  # each body's name: choices that go on alike share a rule
    room = MOST_CHOICES

    def written(tokens: list[int], stretch: Stretch, depth: int) -> str | None:
        nonlocal room
        said = [token for token in (*tokens, *stretch.forced) if token != end]
        if any("\N{REPLACEMENT CHARACTER}" in spelling(token).decode(errors="replace") for token in said):
            return None
        parts = [f"<[{token}]>" for token in said]
        if choice := stretch.choice:
            room -= 1
            if room < 0 or depth > 100 or not choice.few:
                return None
            options = []
            for token in choice.allowed.tolist():
                if (option := written([token], choice.after(token), depth + 1)) is None:
                    return None
                options.append(option)
            parts.append(rules.setdefault(" | ".join(options), f"choice-{len(rules)}"))
        return " ".join(parts) or '""'  # llama.cpp ends the reply where the grammar does

    if (root := written([], constraint.opening, 0)) is None:
        return None
    return "".join([f"root ::= {root}\n", *(f"{name} ::= {body}\n" for body, name in rules.items())])
