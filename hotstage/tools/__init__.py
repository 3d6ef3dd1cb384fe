"""The simulator, the load generator, `plan`, `sweep`, their reports and the GPU check."""
