name: files
source: files
