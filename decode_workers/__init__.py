"""The decode role: a lane, with its own batch policy, for each traffic class."""
