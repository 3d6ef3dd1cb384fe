"""Protocol buffers. The Python files are generated: edit a .proto and run `make protos`."""
