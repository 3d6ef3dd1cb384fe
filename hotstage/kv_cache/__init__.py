"""The paged KV cache: which blocks are in use, and which prefixes they hold."""
