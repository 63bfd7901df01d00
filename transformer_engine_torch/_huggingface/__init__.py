"""All that names transformers, PEFT or accelerate. None of them is imported unless a model uses it."""
