"""The link to the agent: its start-up, one connection, and a channel for each loaded model."""
