name: self_correcting
