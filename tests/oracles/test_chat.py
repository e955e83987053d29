"""The SmolLM2 example against transformers."""

import pytest

import graphdsl as gd

pytestmark = pytest.mark.oracle

# The first answer ends by itself, and the second is cut off.
MESSAGES = ["What is the capital of France?", "Write a short story about a lighthouse keeper."]


def test_smollm2_gives_the_tokens_of_transformers():
    import chat as example
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    own_tokenizer = example.Tokenizer.from_pretrained(example.MODEL)
    chat, lengths = example.build(*example.download(), most_tokens=24), []
    with gd.Session(chat.graph, seed=0) as session:
        for message in MESSAGES:
            given = tokenizer.apply_chat_template(
                [{"role": "user", "content": message}],
                add_generation_prompt=True,
                return_dict=True,
                return_tensors="pt",
            )
            ids = own_tokenizer.encode(example.conversation(message)).ids
            assert ids == given["input_ids"][0].tolist()
            whole = oracle.generate(**given, do_sample=False, max_new_tokens=24)
            expected = whole[0, len(ids) :].tolist()
            assert example.generate(session, chat, ids) == expected
            lengths.append(len(expected))
        assert lengths[0] < lengths[1] == 24
        assert example.generate(session, chat, ids, temperature=1e-6) == expected
        assert example.generate(session, chat, ids, temperature=1.5) != expected
