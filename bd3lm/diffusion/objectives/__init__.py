"""BD3LM, MDLM and AR: three ways to cut a row into blocks and to predict them."""
