name: loglinear
