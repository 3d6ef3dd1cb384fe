"""Ministral: transformers' name for a Mistral that has `layer_types`."""

from hotstage.models.families import mistral

CLASS_NAME = "MinistralForCausalLM"
describe = mistral.describe
