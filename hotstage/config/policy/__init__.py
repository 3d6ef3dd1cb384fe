"""The operator's policy file. keys.py explains how a key is declared, and load.py reads a file."""
