"""The front door: validates and classifies requests, places them, and streams the answers."""
