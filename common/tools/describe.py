"""Class descriptions from a chat model: a prompt to paste, or a model that runs here."""

import json
import re
from typing import Any

import torch
from tqdm import tqdm

from ..system.errors import UserError
from ..text.encoders import loading, quiet

MOST_TOKENS = 60


def prompt_for(classes: list[str]) -> str:
    """Its answer is a file that --descriptions reads."""
    return "\n".join(
        [
            "I am training an image classifier. For each class below, write one sentence of about 20 words that says "
            "what it looks like. Give only what can be seen in a picture: shape, parts, colour and texture. "
            "Mention what tells it from the other classes. Write in English.",
            "",
            "Answer with this JSON object alone. Keep each key exactly as it is, and fill in each value.",
            "",
            json.dumps(dict.fromkeys(classes, ""), indent=1, ensure_ascii=False),
        ]
    )


def whole_sentences(answer: str) -> str:
    """One line, without a last sentence that the limit of tokens cut short."""
    line = " ".join(answer.split())
    whole = re.match(r".*[.!?](?=\s|$)", line)
    return whole[0] if whole else line


def write_descriptions(names: list[str], lm: str, device: torch.device) -> list[str]:
    """One short question a class: a small model keeps to no format, and parrots instructions."""
    with loading(lm) as path:
        import transformers

        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise UserError(f"--lm {lm} is not a chat model: give one, such as HuggingFaceTB/SmolLM2-1.7B-Instruct")
        kind = transformers.AutoModelForCausalLM
        model = kind.from_pretrained(
            path, dtype="auto" if device.type == "cuda" else torch.float32, trust_remote_code=False
        )
    model.to(device)

    answers = []
    for name in tqdm(names, "describing", leave=False, disable=None):
        question = [{"role": "user", "content": f"What does a {name} look like? Answer in one sentence."}]
        tokens = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, enable_thinking=False, return_dict=True, return_tensors="pt"
        ).to(device)
        with quiet():
            (output,) = model.generate(**tokens, max_new_tokens=MOST_TOKENS, do_sample=False)
        answer = tokenizer.decode(output[tokens["input_ids"].shape[1] :], skip_special_tokens=True)
        answers.append(whole_sentences(answer))
    return answers
