# On top of compose.yaml: the workers share the host's first NVIDIA GPU.
x-gpu: &gpu
  environment:
    BATON_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  context: *gpu
  generation: *gpu
