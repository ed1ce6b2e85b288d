name: log
