"""A file for each `model_type` that Hotstage runs, named after it. See docs/adding-a-model.md.

Each has `CLASS_NAME`, the class in transformers that it matches, and `describe(config)`, which
returns the model spec. Its `DEFAULTS` are what transformers assumes where a config is silent.
"""
