name: fixed
rate: 0.75
