name: halves
