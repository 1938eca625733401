# One host with eight H200 cards on NVLink.
# Estimates from data sheets, less what real kernels lose; nothing here was measured.
device: cuda
hosts: 1
ranks-per-host: 8
memory: 139G
read-rate: 4200 GB/s
product-rate: 650 TFLOP/s
latency-within-host: 6 us
rate-within-host: 350 GB/s
