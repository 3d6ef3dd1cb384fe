"""The router's ports, with one adapter for each API.

An adapter declares its fields with the types of `processing/params.py`, makes a request of
`processing/inputs.py`, and encodes the deltas of `runtime/outputs.py` and any `ApiError` in its
API's form. Other files call that encoding "wording".
"""
