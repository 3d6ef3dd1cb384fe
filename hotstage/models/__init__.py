"""What a model is: its checkpoint, and the spec that every back end runs."""
