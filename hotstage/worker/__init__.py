"""The worker that both roles run: its core, its event loop, and its links to the routers."""
