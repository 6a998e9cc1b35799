%YAML 1.2
---
application:
  title: Low-dose CT denoiser
  version: 0.6.0
  input-formats: ["file"]
  output-formats: ["file"]

resources:
  cpu: 2
  gpu: 1
  memory: 4Gi
  gpuMemory: 4Gi
