name: clipped
low: 0.45
high: 0.95
redraw: true
search: false
