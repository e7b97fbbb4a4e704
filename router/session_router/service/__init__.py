"""Many sessions on many replicas: ownership, handover, parking and webhooks."""
