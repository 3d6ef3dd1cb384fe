"""An operator's view of a running cluster, and its controls, over HTTP."""
