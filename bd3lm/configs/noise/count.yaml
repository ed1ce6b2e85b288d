name: count
