"""Send a cell the requests of the chat contract, and write the one that shows a failure."""
