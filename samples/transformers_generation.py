"""Generates from a left-padded batch with a Transformers model, and checks the tokens against eager attention's.

Name a model to download and use it, such as HuggingFaceTB/SmolLM2-135M-Instruct. Else a tiny Llama has random weights.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import sdpa_graph.transformers

PROMPTS = ["The capital of France is", "Attention lets each token of a sentence look at"]
device = "cuda" if torch.cuda.is_available() else "cpu"
sdpa_graph.transformers.register()

if len(sys.argv) > 1:
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32", attn_implementation="sdpa_graph")
    tokens, live = map(tokenizer(PROMPTS, padding=True, return_tensors="pt").get, ("input_ids", "attention_mask"))
    show = tokenizer.decode
else:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    special = {"pad_token_id": 0, "eos_token_id": None}
    config = LlamaConfig(vocab_size=128, num_key_value_heads=2, initializer_range=0.1, **sizes, **special)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa_graph")
    tokens = torch.tensor([list(prompt.encode().rjust(max(map(len, PROMPTS)), b"\0")) for prompt in PROMPTS])
    live, show = (tokens != 0).long(), torch.Tensor.tolist


def generate():
    made = model.to(device).generate(
        tokens.to(device), attention_mask=live.to(device), max_new_tokens=16, do_sample=False
    )
    return made[:, tokens.shape[1] :]


ours = generate()
for prompt, continuation in zip(PROMPTS, ours, strict=True):
    print(f"{prompt!r} -> {show(continuation)!r}")
model.set_attn_implementation("eager")
if not torch.equal(ours, generate()):
    sys.exit("Eager attention gives other tokens.")
print(f"Eager attention gives the same tokens, on {device}.")
