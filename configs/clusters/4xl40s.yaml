# One host with four L40S cards on PCIe 4.0.
# Estimates from data sheets, less what real kernels lose; nothing here was measured.
device: cuda
hosts: 1
ranks-per-host: 4
memory: 44.5G
read-rate: 720 GB/s
product-rate: 220 TFLOP/s
latency-within-host: 9 us
rate-within-host: 18 GB/s
