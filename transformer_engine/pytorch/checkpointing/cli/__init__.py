"""The te-checkpoint command. It is the fork's own, and does not go upstream."""
