"""Drafters: small additions to a frozen model that guess its next tokens."""
