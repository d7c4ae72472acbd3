"""Conversations of several turns, and the work that they take."""


def converse(llm, openings, turns, **options):
    """Carry some conversations on as one batch. Returns each turn's prompt and new tokens."""
    conversations, said = [[{"role": "user", "content": opening}] for opening in openings], []
    for turn in range(turns):
        completions = llm.chat(conversations, max_new_tokens=6, ignore_eos=True, **options)
        for messages, completion in zip(conversations, completions, strict=True):
            said.append((llm.chat_prompt(messages), completion.token_ids))
            reply = completion.text.encode("ascii", "replace").decode()
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": f"And {turn}?"}]
    return said


def watch(llm):
    """A list that gains each step as it is launched."""
    steps, launch = [], llm.engine.runner.launch
    llm.engine.runner.launch = lambda step: steps.append(step) or launch(step)
    return steps


def computed(steps):
    return sum(len(step.token_ids) for step in steps)
