"""Speed and scale, measured beside a peer in the same run. Nothing here needs Hydra, except `data`."""
