"""Speculative decoding's proposers. scheduler/drafts.py decides which draft tokens to verify."""
