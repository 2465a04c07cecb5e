"""A user's score for prompts.jsonl. Even random replies differ in it, so GRPO has a gradient."""


def share(reply, row):
    return reply.count(row["letter"]) / len(reply)
