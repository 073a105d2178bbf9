"""Read a server's chat route: its prompts, its defaults, its turns and their thoughts."""
