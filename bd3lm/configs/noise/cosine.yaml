name: cosine
