name: diffusion_gemma
diffusion_weight: 1.0
