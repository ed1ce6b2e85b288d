name: sqrt
