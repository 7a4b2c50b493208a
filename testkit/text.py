"""Made-up text, and a tokenizer.json that has a token for each of its words."""

import json

import numpy as np

_SYLLABLES = [consonant + vowel for consonant in "bdgk" for vowel in "aeio"]
WORDS = ["<unk>", "<s>", *_SYLLABLES, *(a + b for a in _SYLLABLES for b in _SYLLABLES)][:160]


def prose(words, seed=0):
    picks = np.random.default_rng(seed).choice(WORDS[2:], (words // 10, 10))
    return "".join(" ".join(line) + "\n" for line in picks)


def tokenizer_json(opens=False):
    """With `opens`, it puts <s> before each text."""
    start, text = {"id": "<s>", "type_id": 0}, {"id": "A", "type_id": 0}
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": start}, {"Sequence": text}],
        "pair": [{"SpecialToken": start}, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    vocabulary = {word: place for place, word in enumerate(WORDS)}
    content = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if opens else None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    return json.dumps(content).encode()
