# Two hosts, each with eight H100 SXM cards on NVLink and eight 400 Gbit/s InfiniBand ports.
# Estimates from data sheets, less what real kernels lose; nothing here was measured.
device: cuda
hosts: 2
ranks-per-host: 8
memory: 79G
read-rate: 3000 GB/s
product-rate: 650 TFLOP/s
latency-within-host: 6 us
rate-within-host: 350 GB/s
latency-between-hosts: 20 us
rate-between-hosts: 2900 Gbit/s
