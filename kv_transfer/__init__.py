"""Moving a request's KV from the worker that holds it to the worker that needs it."""
