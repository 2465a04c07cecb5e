"""What the lessons teach. docs/architecture.md gives the order to read it in."""
