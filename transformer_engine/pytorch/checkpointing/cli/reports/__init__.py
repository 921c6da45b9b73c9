"""The commands that only read: inspect, verify and diff."""
