"""The votes on a prompt read its keys and values once."""
