"""The NVIDIA GPU backend. NVIDIA's packages are loaded only once a GPU is used."""
