name: pydoc
source: pydoc
