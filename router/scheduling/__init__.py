"""Who is taken, where each request runs, and what the router knows of its workers. No I/O."""
