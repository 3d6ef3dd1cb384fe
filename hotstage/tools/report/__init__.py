"""A command's findings: a short answer in the terminal, and a folder with the whole of them."""
