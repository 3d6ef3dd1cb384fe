"""What a model is: its checkpoint, and the description that every back end runs."""
