"""transformers and peft models, and the fast path."""
