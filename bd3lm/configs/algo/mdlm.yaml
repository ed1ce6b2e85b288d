name: mdlm
