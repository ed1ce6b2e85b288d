"""Likelihoods with error bars, sample quality, embeddings, plots and reports."""
