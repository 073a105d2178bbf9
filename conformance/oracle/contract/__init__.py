"""Judge a server's answers by the chat contract."""
