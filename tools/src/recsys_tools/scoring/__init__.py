"""The commands that use a trained run: `predict`, `evaluate` and `export`.

`commands` has all three, and `trained` loads the run for them. `program` builds the exported model,
whose ids are hashed by `torch_ids` with the string operations of `torch_text`.
"""
