"""A tool's input: its JSON schema, and its validation and conversion to the annotated types."""
