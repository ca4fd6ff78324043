"""What a model would generate in each answer of a chat, worked out with transformers alone."""

import json
import os
import re

# Each family's end token and then its other stop tokens, by the start of its templates' names. The longest start wins.
_STOPS = {
    "": ["<|im_end|>", "<|endoftext|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|endoftext|>", "<|call|>"],
    "idefics": ["</s>", "<end_of_utterance>"],
    "inkling": ["<|endoftext|>", "<|content_model_end_sampling|>"],
    "laguna": ["<|endoftext|>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
}
_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+?>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
_OPENING = re.compile(r"(<think>\n?|<\|channel>thought\n)?\Z")


def stops_of(name):
    return _STOPS[max((start for start in _STOPS if name.startswith(start)), key=len)]


def control_tokens(templates):
    return sorted({"<s>", "</s>", "<eos>", *(token for source in templates for token in _TOKEN.findall(source))})


def rendering(tokenizer, template, messages, **arguments):
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **arguments)


def with_argument_text(messages):
    """As OpenAI writes calls, which is all that some templates read."""

    def rewritten(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(rewritten, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def with_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def generated(tokenizer, template, messages, texts, stops, **arguments):
    """Each answer's start, what may be learnt before that, its end, and whether it stops.

    An answer starts where its generation prompt and the whole rendering part ways, counted from the message before.
    `texts` are the messages' own texts.
    """
    whole = rendering(tokenizer, template, messages, **arguments)
    answers = []
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt = rendering(tokenizer, template, messages[:turn], add_generation_prompt=True, **arguments)
        before, after = prompt.index(texts[turn - 1]), whole.index(texts[turn - 1])
        agreed = os.path.commonprefix([prompt[before:], whole[after:]])  # noqa: RUF071
        start = after + len(re.sub(r"<[^<>]*$", "", agreed))  # Not in the middle of a tag.
        # Some prompts close the reasoning at once. An answer with reasoning has no true prompt then, and may open it.
        opens = agreed != prompt[before:]
        opening = _OPENING.search(whole[:start]).group() if opens else ""
        following = (
            whole.find(text, start) for text, later in zip(texts, messages, strict=True) if later["role"] != "assistant"
        )
        ceiling = min((at for at in following if at >= 0), default=len(whole))
        ends = [at + len(stop) for stop in stops if (at := whole.find(stop, start, ceiling)) >= 0]
        answers.append((start, opening, min(ends, default=ceiling), bool(ends)))
    return answers
